"""Trains attention and routing on the same small tasks, and prints a table for each task.

Each reader tries four settings with seed 0. The best on validation is then run with three other
seeds, whose results on the test set are reported.
"""

import argparse
import math
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.learning.hidden_words import HiddenWords
from benchmarks.learning.imitation import Imitation
from benchmarks.learning.lookup import Lookup
from benchmarks.learning.readers import Outcome, Setting, settings

TRIALS = {"lookup": Lookup, "imitation": Imitation, "hidden-words": HiddenWords}
INPUTS = {"imitation": ["multi30k"], "hidden-words": ["photos", "captions"]}
SEEDS = 1, 2, 3


def row(trial: Any, reader: str) -> str:
    def run(setting: Setting, seed: int) -> Outcome:
        torch.manual_seed(seed)
        return trial.run(setting)

    tried = {setting: run(setting, 0).validation for setting in settings(reader, trial.rate)}
    best = min(tried, key=lambda setting: (math.isnan(tried[setting]), tried[setting]))
    outcomes = [run(best, seed) for seed in SEEDS]
    results = ", ".join(f"{x.test:.{trial.digits}f}".replace("inf", "never") for x in outcomes)
    milliseconds = 1e3 * median(x.seconds_a_step for x in outcomes)
    return f"| {reader} | {best} | {results} | {milliseconds:.1f} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--multi30k", type=Path, help="a clone of multi30k/dataset")
    parser.add_argument("--photos", type=Path, help="a zip file of 4,000 photographs or more")
    parser.add_argument("--captions", type=Path, help="their captions, as name<TAB>caption")
    parser.add_argument("--cache", type=Path, default=Path("build/learning"), help="for features")
    args = parser.parse_args(arguments)
    for name in args.trials:
        for option in INPUTS.get(name, []):
            if (path := getattr(args, option)) is None or not path.exists():
                parser.error(f"the trial {name} needs an existing --{option}, got {path}")
            args.cache.mkdir(parents=True, exist_ok=True)

    torch.set_num_threads(1)  # so that processor time is the time of a step
    for name in args.trials:
        trial = TRIALS[name](args)
        print(f"\n| {name} | Setting | {trial.measure} | ms a step |\n|---|---|---|---|")
        for reader in trial.readers:
            print(row(trial, reader), flush=True)


if __name__ == "__main__":
    main()
