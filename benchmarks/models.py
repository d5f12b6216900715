"""Whole-model speed, with a picture for every sentence: python -m benchmarks.models FOLDER

Sentences, features and weights are random, and every translation runs to its full length, so each
system does the same work. The features are in memory: reading a store is not timed.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

import capsroute
from benchmarks.measure import Timed
from benchmarks.report import write_csv
from capsroute.runtime.backends import BACKENDS
from mmt_models import Batch, DataSpec, Model, Vocabulary
from mmt_models.engine.runtime import use_pooled_dropout
from mmt_models.engine.settings import TrainingSettings
from mmt_models.engine.systems import SYSTEMS, choose_settings
from mmt_models.engine.trainer import make_optimizer
from mmt_models.models.base import Features, FeatureSpec
from mmt_models.models.search import BeamSearch, SearchSettings

SENTENCES, LENGTH, VOCABULARY, CLASSES, ROUNDS = 128, 16, 6_000, 80, 5
TOKENS = Vocabulary(VOCABULARY, suppressed_ids=(0, 1))
PAPERS_READER = {
    "gated_ones": 0,
    "num_outputs": 1,
    "reading_layers": 1,
    "standardize": False,
    "feature_dropout": 0.3,
    "routing_dropout": 0.1,
}
SPECS = {
    "grid": FeatureSpec("grid", 196, 1_024),
    "regions": FeatureSpec("regions", 10, CLASSES, [str(number) for number in range(CLASSES)]),
}


def build(name: str, backend: str, device: torch.device) -> Model:
    system = SYSTEMS[name]
    settings = choose_settings(
        system, system.recipe("quick"), PAPERS_READER | {"backend": backend} if system.reads else {}
    )
    class_tokens = [[TOKENS.end_id + 1 + number] for number in range(CLASSES)]
    data = DataSpec(TOKENS, TOKENS, {k: SPECS[k] for k in system.reads}, class_tokens)
    model = system.build(settings, data)
    for module in model.modules():
        if isinstance(module, capsroute.ContextRouting):
            torch.nn.init.xavier_uniform_(module.gate_weight, gain=0.1)
    if device.type == "cpu":
        use_pooled_dropout(model)
    return model.to(device)


def random_batch(device: torch.device) -> Batch:
    source, target = torch.randint(
        TOKENS.end_id + 1, VOCABULARY, (2, SENTENCES, LENGTH), device=device
    )
    features = {
        kind: Features(
            torch.arange(SENTENCES), torch.rand(SENTENCES, s.items, s.width).half(), None, None
        )
        for kind, s in SPECS.items()
    }
    mask = torch.ones_like(source, dtype=torch.bool)
    return Batch(source, mask, target, mask, {k: part.to(device) for k, part in features.items()})


def train_step(model: Model, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    optimizer.zero_grad()
    loss = model.train()(batch).objective.mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def decode(model: Model, batch: Batch) -> None:
    # So large a penalty makes the longest translation win, whatever the weights.
    settings = SearchSettings(length_penalty=8, max_output_length=LENGTH)
    model.eval().generate(batch, BeamSearch(TOKENS, settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for models-<device>.csv")
    folder = parser.parse_args().folder
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    fused = [
        name
        for name, backend in BACKENDS.items()
        if backend.device_type == device.type
        and name != "cuda"  # It has no float32.
        and not backend.missing()
    ]
    torch.manual_seed(0)
    batch, calls = random_batch(device), {}
    for system in [("transformer", "auto"), *(("dccn", name) for name in (*fused, "reference"))]:
        model = build(*system, device)
        optimizer = make_optimizer(model, TrainingSettings())
        calls[system, "train"] = partial(train_step, model, optimizer, batch)
        calls[system, "decode"] = partial(decode, model, batch)
    _warm_up, *rounds = (
        {key: Timed(call, 1).seconds() for key, call in calls.items()} for _ in range(1 + ROUNDS)
    )
    seconds = {key: median(times[key] for times in rounds) for key in calls}
    rows: list[dict[str, Any]] = [
        {
            "model": system[0],
            "backend": system[1] if system[0] == "dccn" else "",
            "training_tokens_per_second": round(SENTENCES * LENGTH / seconds[system, "train"]),
            "decoded_sentences_per_second": SENTENCES / seconds[system, "decode"],
        }
        for system in dict.fromkeys(system for system, _ in calls)
    ]
    write_csv(folder / f"models-{device.type}.csv", rows)
    print((folder / f"models-{device.type}.csv").read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
