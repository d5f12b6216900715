"""Pretrained networks, loaded by name: a backbone of timm or transformers, and a detector."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.models._features import FeatureGetterNet
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from mmt_models.engine.files import first_few
from mmt_models.models.errors import UserError
from mmt_models.models.pretrained.hub import from_pretrained

CELL_PIXELS = 16  # A grid comes from the last stage with cells this small: res4f in a ResNet-50.
MOST_REGIONS = 10
LEAST_CONFIDENCE = 0.5
MOST_OVERLAP = 0.5  # On a small input, DETR reports one object several times.
WHOLE_VIEW = {"crop_pct": 1.0, "crop_mode": "squash"}  # in timm's terms: stretched, and not cropped


class Backbone:
    """A timm model, which gives a picture's grid or its pooled vector."""

    def __init__(
        self,
        name: str,
        size: int | None,
        pooled: bool,
        device: torch.device,
        norm: bool,
        crop: bool,
    ) -> None:
        """`norm` is whether the grid of a ViT's last block goes through its final norm."""
        self.device, self.origin = device, dict[str, Any](backbone=name)
        try:
            bare = timm.create_model(name, features_only=not pooled)
            options: dict[str, Any] = {"num_classes": 0}
            if not pooled:
                cells = [stage["reduction"] for stage in bare.feature_info.info]
                stage = max((i for i, n in enumerate(cells) if n <= CELL_PIXELS), default=-1)
                options = {"features_only": True, "out_indices": (stage,)}
                self.origin["stage"] = stage
                if norm and isinstance(bare, FeatureGetterNet) and stage == len(cells) - 1:
                    options, self.origin["norm"] = {}, True
            if size and bare.pretrained_cfg.get("fixed_input_size"):
                options["img_size"] = size
            network = timm.create_model(name, pretrained=True, **options)
        except KeyError as error:
            raise UserError(
                f"{name} is not a model of timm: its config.json has no {error}. For a model of "
                "transformers, give its name or folder alone, such as facebook/dinov2-small."
            ) from None
        except (RuntimeError, OSError, ValueError, TypeError, AssertionError) as error:
            raise UserError(f"timm could not load the backbone {name}: {error}") from None
        preprocessing = resolve_model_data_config(network, {"img_size": size})
        if not crop:
            preprocessing |= WHOLE_VIEW
        if "norm" in self.origin:
            network = FeatureGetterNet(network, (stage,), norm=True)
        self.network = network.eval().to(device, memory_format=torch.channels_last)
        self.transform = create_transform(**preprocessing)
        for key, value in preprocessing.items():
            self.origin[key] = list(value) if isinstance(value, tuple) else value
        try:
            _, self.items, self.width = self([Image.new("RGB", (8, 8))]).shape
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{name} cannot take pictures of size {size}: {error}") from None

    @torch.inference_mode()
    def __call__(self, pictures: Sequence[Image.Image]) -> Tensor:
        """[pictures, cells, channels], the cells row by row. A pooled vector is one cell."""
        pixels = torch.stack([self.transform(picture) for picture in pictures])
        result = self.network(pixels.to(self.device, memory_format=torch.channels_last))
        if isinstance(result, Tensor):
            return result[:, None].cpu()
        if getattr(self.network, "output_fmt", None) == "NHWC":
            return result[0].flatten(1, 2).cpu()
        return result[0].flatten(2).transpose(1, 2).cpu()


class Regions(NamedTuple):
    """A picture's detections, the surest first."""

    classes: Tensor  # [regions, classes], a distribution for each
    boxes: Tensor  # [regions, 4], corners as fractions of the picture


class Detector:
    """A DETR from transformers. It sees the whole picture, stretched to a square."""

    def __init__(self, name: str, size: int, device: torch.device) -> None:
        network = from_pretrained("AutoModelForObjectDetection", name, use_safetensors=True)
        self.processor = from_pretrained("AutoImageProcessor", name)
        self.network = network.eval().to(device, torch.float32, memory_format=torch.channels_last)
        self.size, self.device = size, device
        self.origin = {"detector": name, "detector_size": size}
        labels = sorted(network.config.id2label.items())
        self.class_numbers = [number for number, label in labels if label != "N/A"]
        self.class_names = [label for _, label in labels if label != "N/A"]

    @torch.inference_mode()
    def __call__(self, pictures: Sequence[Image.Image]) -> list[Regions]:
        square = {"height": self.size, "width": self.size}
        pixels = self.processor(list(pictures), size=square, return_tensors="pt")["pixel_values"]
        found = self.network(pixel_values=pixels.to(self.device, memory_format=torch.channels_last))
        has_no_object_class = found.logits.shape[-1] > self.network.config.num_labels
        chances = found.logits.softmax(-1) if has_no_object_class else found.logits.sigmoid()
        corners = box_convert(found.pred_boxes, "cxcywh", "xyxy").clamp(0, 1)
        return list(map(surest_regions, chances[..., self.class_numbers].cpu(), corners.cpu()))


def surest_regions(chances: Tensor, boxes: Tensor) -> Regions:
    confidence, classes = chances.max(-1)
    kept = batched_nms(boxes, confidence, classes, MOST_OVERLAP)
    kept = kept[confidence[kept] >= LEAST_CONFIDENCE][:MOST_REGIONS]
    return Regions(chances[kept] / chances[kept].sum(-1, keepdim=True), boxes[kept])


class VisionEncoder:
    """DINOv2, SigLIP, CLIP or the like: the patches after its final norm, or its pooled vector."""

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
