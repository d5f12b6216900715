"""Trained runs on one split, with a picture for every sentence.

python -m benchmarks.decoding FOLDER SPLIT RUN...

A sentence whose picture the features lack borrows another's. The times include reading the stores,
and exclude starting Python and loading the run.
"""

import argparse
import time
from itertools import cycle
from pathlib import Path
from statistics import median

from benchmarks.report import write_csv
from mmt_models import Translator, load
from mmt_models.engine.batches import Inputs
from mmt_models.tools.analysis.splits import read_splits

ROUNDS = 3


def with_every_picture(translator: Translator, split: str) -> Inputs:
    corpus, splits = read_splits(translator, None, [split])
    features, names = translator.features, splits[split].text.pictures
    spare = cycle([name for name in corpus.read("train").pictures if name in features])
    return splits[split].with_pictures([x if x in features else next(spare, "") for x in names])


def seconds(translator: Translator, inputs: Inputs) -> float:
    start = time.perf_counter()
    translator.best(inputs)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for decoding-<device>.csv")
    parser.add_argument("split")
    parser.add_argument("runs", type=Path, nargs="+", help="the first is the baseline")
    args = parser.parse_args()
    translators = [load(run, allow_missing_pictures=True) for run in args.runs]
    inputs = [with_every_picture(translator, args.split) for translator in translators]
    rounds = [list(map(seconds, translators, inputs)) for _ in range(ROUNDS)]
    medians = [median(times) for times in zip(*rounds, strict=True)]
    rows = [
        {
            "model": translator.run.record.model,
            "sentences": len(inputs[0].text.source),
            "seconds": taken,
            "speed_against_first": medians[0] / taken,
        }
        for translator, taken in zip(translators, medians, strict=True)
    ]
    path = args.folder / f"decoding-{translators[0].device.type}.csv"
    write_csv(path, rows)
    print(path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
