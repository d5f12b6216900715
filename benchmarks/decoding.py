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
from mmt_models.data.batches import has_picture
from mmt_models.splits import Exam

ROUNDS = 3


def seconds(exam: Exam, split: str) -> float:
    text, stores = exam.texts[split], exam.engine.stores
    spare = cycle(
        [name for name in exam.corpus.read("train").pictures if has_picture(name, stores)]
    )
    pictures = [name if has_picture(name, stores) else next(spare, "") for name in text.pictures]
    start = time.perf_counter()
    exam.engine.translate(text.source, pictures)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for decoding-<device>.csv")
    parser.add_argument("split")
    parser.add_argument("runs", type=Path, nargs="+", help="the first is the baseline")
    args = parser.parse_args()
    exams = [Exam(run, [args.split], allow_missing_pictures=True) for run in args.runs]
    rounds = [[seconds(exam, args.split) for exam in exams] for _ in range(ROUNDS)]
    medians = [median(times) for times in zip(*rounds, strict=True)]
    rows = [
        {
            "model": exam.run.record.model,
            "sentences": len(exam.texts[args.split].source),
            "seconds": taken,
            "speed_against_first": medians[0] / taken,
        }
        for exam, taken in zip(exams, medians, strict=True)
    ]
    path = args.folder / f"decoding-{exams[0].engine.device.type}.csv"
    write_csv(path, rows)
    print(path.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
