"""Gated fusion (Wu et al. 2021), as a plug-in.

mmt train --plugin examples/gated_fusion.py --model gated-fusion --features POOLED ...
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

import mmt_models


class GatedFusion(mmt_models.Reader):
    """H + sigmoid(W e + U H) * e, where e is the projected picture."""

    def __init__(self, feature_width: int, width: int, settings: Mapping[str, Any]) -> None:
        super().__init__(feature_width, width, settings)
        self.project = nn.Linear(feature_width, width)
        self.picture_gate = nn.Linear(width, width)
        self.text_gate = nn.Linear(width, width, bias=False)

    def look(self, features: Tensor, mask: Tensor) -> Tensor:
        return self.project(features)  # [P, 1, width]

    def forward(self, states: Tensor, seen: Tensor, mask: Tensor) -> Tensor:
        return states + (self.picture_gate(seen) + self.text_gate(states)).sigmoid() * seen


mmt_models.add_reader("gated-fusion", GatedFusion, reads=["pooled"], place="encoder")
