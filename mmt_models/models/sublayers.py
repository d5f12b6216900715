"""The Transformer with a reader of any kind, at DCCN's sites or in sub-layers of its own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mmt_models.models.base import DataSpec, RoutingTrace
from mmt_models.models.dccn import DCCN, PictureReader
from mmt_models.models.layers import Residual
from mmt_models.models.readers import PictureCache, Reader
from mmt_models.models.settings import Settings

PLACES = ("decoder", "encoder", "encoder-sublayer", "decoder-sublayers")


class PictureSublayer(PictureReader):
    """Adds what was read to the states, as any sub-layer of the Transformer does."""

    def __init__(self, around: Residual, projection: nn.Module, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.around, self.projection = around, projection

    def forward(self, states: Tensor, cache: PictureCache) -> Tensor:
        read = super().forward(self.around.before(states), cache)
        return self.around.after(states, self.projection(read))

    def trace(self, states: Tensor, cache: PictureCache) -> RoutingTrace | None:
        return super().trace(self.around.before(states), cache)

    def without_picture(self, reader: Reader, states: Tensor) -> Tensor:
        return torch.zeros_like(states)


class MultimodalTransformer(DCCN):
    """The Transformer with a `reader` at one `place`, as `add_reader` describes it.

    With neither argument, it is DCCN.
    """

    def __init__(
        self,
        settings: Settings,
        data: DataSpec,
        reader: type[Reader] | None = None,
        place: str = "decoder",
    ) -> None:
        self._reader, self._place = reader, place
        super().__init__(settings, data)

    def _add_readers(
        self, settings: Settings, data: DataSpec, reader: type[Reader] | None = None, site: str = ""
    ) -> tuple[str, Mapping[int, PictureReader]]:
        own, place = self.settings, self._place
        reading = settings, data, own.width, self._reader
        if place == "encoder-sublayer":
            around = replace(own, prenorm=False).residual()
            self.picture = PictureSublayer(around, nn.Linear(own.width, own.width), *reading)
            return "encoder", {own.layers - 1: self.picture}
        if place == "decoder-sublayers":
            layers = range(own.layers)
            by_layer = {i: PictureSublayer(own.residual(), nn.Identity(), *reading) for i in layers}
            self.pictures = nn.ModuleList(by_layer.values())
            return "sublayer", by_layer
        return super()._add_readers(
            settings, data, self._reader, "" if place == "decoder" else place
        )
