"""A vision encoder of transformers, such as DINOv2, SigLIP, CLIP or ViT, as a backbone."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from mmt_models.common.errors import UserError
from mmt_models.common.files import first_few
from mmt_models.common.hub import from_pretrained

WHOLE_VIEW = {"crop_pct": 1.0, "crop_mode": "squash"}  # in timm's terms: stretched, and not cropped


class VisionEncoder:
    """It gives a picture's patches after the final norm, or its pooled vector."""

    def __init__(
        self, name: str, size: int | None, pooled: bool, device: torch.device, crop: bool
    ) -> None:
        model, report = from_pretrained(
            "AutoModel", name, dtype=torch.float32, output_loading_info=True
        )
        network = getattr(model, "vision_model", model)  # CLIP and SigLIP also encode text.
        if not isinstance(getattr(network.config, "patch_size", None), int):
            raise UserError(f"{name} is not a vision transformer. Name one, or a model of timm.")
        if missing := [key for key in report["missing_keys"] if not key.startswith("pooler.")]:
            raise UserError(f"{name} lacks some of its weights: {first_few(sorted(missing))}.")
        self.network, self.device, self.pooled = network.eval().to(device), device, pooled
        self.processor = from_pretrained("AutoImageProcessor", name)
        takes = inspect.signature(network.forward).parameters
        self.options = {key: True for key in takes if key == "interpolate_pos_encoding"}
        self.is_masking = "noise" in takes  # ViT-MAE sorts its patches by noise, and drops some.
        if self.is_masking:
            network.config.mask_ratio = 0.0
        # It tells other weights under the same name apart, whatever transformers calls them.
        weights = (x for key, x in network.named_parameters() if not key.startswith("pooler."))
        checksum = f"{sum(x.detach().cpu().double().square().sum().item() for x in weights):.7e}"
        try:
            self.sizes, view = _view(self.processor, size, crop)
            self.origin = {"backbone": name, "checksum": checksum, **view}
            first, second = self([Image.new("RGB", (8, 8))] * 2)
        except (RuntimeError, ValueError, TypeError, AttributeError, KeyError) as error:
            wanted = f"squares of {size} pixels" if size else "squares of one size"
            raise UserError(f"{name} cannot encode pictures as {wanted}: {error}") from None
        if (first - second).norm() > 1e-2 * first.norm():
            raise UserError(f"{name} encodes a picture differently each time. Name another.")
        self.items, self.width = first.shape

    @torch.inference_mode()
    def __call__(self, pictures: Sequence[Image.Image]) -> Tensor:
        """[pictures, cells, channels], the cells row by row. A pooled vector is one cell."""
        pixels = self.processor(list(pictures), return_tensors="pt", **self.sizes)["pixel_values"]
        cells = math.prod(side // self.network.config.patch_size for side in pixels.shape[2:])
        in_order = torch.arange(float(cells), device=self.device).expand(len(pixels), -1)
        options = self.options | ({"noise": in_order} if self.is_masking else {})
        found = self.network(pixels.to(self.device), **options)
        tokens = found.last_hidden_state
        if self.pooled:  # A ViT classifier has no weights for its pooler, and uses the class token.
            is_learnt = hasattr(getattr(self.network, "pooler", None), "dense")
            return (tokens[:, 0] if is_learnt or self.is_masking else found.pooler_output)[
                :, None
            ].cpu()
        if hasattr(self.network, "pre_layrnorm"):  # CLIP keeps its final norm for the class token.
            tokens = self.network.post_layernorm(tokens)
        if tokens.shape[1] < cells:
            raise ValueError("it does not give a vector for each patch")
        return tokens[:, -cells:].cpu()  # Class and register tokens come first.


def _view(processor: Any, size: int | None, crop: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """The processor's options for a square of that size, and what it sees, in timm's terms."""
    resize, is_cropped = dict(processor.size), bool(getattr(processor, "do_center_crop", False))
    resized = resize.get("shortest_edge") or resize["height"]
    own = dict(processor.crop_size)["height"] if is_cropped else resized
    side, is_squashed = size or own, not resize.get("shortest_edge")
    if not crop:
        resized, is_squashed = own, True
    edges = ("height", "width") if is_squashed else ("shortest_edge",)
    options = {
        "size": dict.fromkeys(edges, round(resized * side / own)),
        "do_center_crop": True,
        "crop_size": {"height": side, "width": side},
    }
    mode = "squash" if is_squashed else "center"
    return options, {"input_size": [3, side, side], "crop_pct": own / resized, "crop_mode": mode}
