"""A run's model on a device: its weights, its precision, its dropout and its routing back ends."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from capsroute import ContextRouting, DynamicRouting, calls_by_plan
from mmt_models.engine.record import without_limits
from mmt_models.engine.run import Run
from mmt_models.models.base import DataSpec, Model
from mmt_models.models.errors import UserError, log

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(run: Run, device: torch.device) -> AbstractContextManager[Any]:
    dtype = PRECISIONS[run.settings["precision"]]
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def decoding_autocast(run: Run, device: torch.device) -> AbstractContextManager[Any]:
    """The precision of training, on a GPU. Most CPUs are far slower in 16 bits."""
    return autocast(run, device) if device.type == "cuda" else nullcontext()


def build_model(run: Run, device: torch.device) -> Model:
    """With fresh weights. Call it under the autocast of its use: a back end may need 16 bits."""
    specs, source = run.record.features, run.source_tokenizer
    classes = [name for spec in specs.values() for name in spec.class_names]
    class_tokens = source.encode(run.form.tokenize(classes, run.form.source))
    data = DataSpec(source, run.target_tokenizer, specs, class_tokens)
    model = run.system.build(run.settings, data).to(device)
    try:
        for module in model.modules():
            if isinstance(module, ContextRouting | DynamicRouting):
                module.chosen_backend()
    except (RuntimeError, ValueError, TypeError) as error:
        raise UserError(str(error)) from None
    if run.settings["fast_dropout"]:
        use_pooled_dropout(model)
    log.info(f"Device: {device}.")
    return model


def load_weights(model: Model, weights: dict[str, Tensor], path: Path) -> None:
    weights = without_limits(weights, own := model.saved_state().keys())
    try:
        if differing := weights.keys() ^ own:
            raise RuntimeError(f"only one of them has {min(differing)}")
        model.load_state_dict(weights, strict=False)
    except RuntimeError as error:
        raise UserError(f"{path} does not fit its run's model: {error!s:.300}") from None


class PooledDropout(nn.Dropout):
    """Cuts each mask from a random place in one long pool.

    On a CPU, drawing a mask costs more than the layer before it.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        pool = _mask_pool(self.p, 1 << max(22, (x.numel() * 5 // 4).bit_length()), x.device)
        start = int(torch.randint(len(pool) - x.numel(), ()))
        return x * pool[start : start + x.numel()].view(x.shape).to(x.dtype)


@lru_cache(maxsize=8)
def _mask_pool(rate: float, size: int, device: torch.device) -> Tensor:
    # Its own generator makes the pool the same in a resumed run, and on every device.
    draws = torch.rand(size, generator=torch.Generator().manual_seed(0))
    return draws.ge_(rate).div_(1 - rate).to(device)


def use_pooled_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Dropout and 0 < child.p < 1:
                setattr(parent, name, PooledDropout(child.p))


@contextmanager
def logging_backends() -> Iterator[None]:
    """On a GPU the choice is made by timing, so it is known only after the calls."""
    before = calls_by_plan()
    yield
    if ran := calls_by_plan() - before:
        calls = ", ".join(f"{plan} ({count:,} calls)" for plan, count in ran.most_common())
        log.info(f"Routing back end: {calls}.")
