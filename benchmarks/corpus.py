"""Time and memory against the amount of text: python -m benchmarks.corpus FOLDER MULTI30K

The larger corpus is the training text ten times over, with a word of its own on every line, so that
the vocabulary grows too. "load" is all that `mmt train` does before its first update. Each step has
a process of its own, which loads the same imports. Linux only.
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.report import write_csv
from mmt_models import prepare
from mmt_models.engine.batches import training_batches
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.devices import World
from mmt_models.engine.files import read_lines, write_lines
from mmt_models.engine.systems import SYSTEMS
from mmt_models.engine.train import Job, make_trainer


def measure(step: str, folder: Path) -> dict[str, float]:
    imports, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    if step == "prepare":
        prepare(folder, "en", "de", folder / "corpus")
    else:
        corpus, system = Corpus(folder / "corpus"), SYSTEMS["transformer"]
        job = Job(corpus, system, system.recipe("quick"), folder / "run", [], {})
        trainer = make_trainer(job, World(torch.device("cpu")))
        next(training_batches(trainer.examples, trainer.settings, 0))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"seconds": seconds, "peak_megabytes": peak / 1e3, "imports_megabytes": imports / 1e3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for corpus.csv")
    parser.add_argument("multi30k", type=Path, help="a clone of multi30k/dataset")
    args, rows = parser.parse_args(), []
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            for language in ("en", "de"):
                lines = read_lines(args.multi30k / f"data/task1/raw/train.{language}.gz")
                marked = (f"w{n} {lines[n % len(lines)]}" for n in range(copies * len(lines)))
                write_lines(Path(scratch, f"train.{language}"), marked)
                write_lines(Path(scratch, f"val.{language}"), lines[:10])
            for step in ("prepare", "load"):
                with multiprocessing.get_context("spawn").Pool(1) as process:
                    cost = process.apply(measure, (step, Path(scratch)))
                rows.append({"step": step, "pairs": copies * len(lines), **cost})
    write_csv(args.folder / "corpus.csv", rows)
    print((args.folder / "corpus.csv").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
