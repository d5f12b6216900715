"""Pretrained networks, loaded by name: a backbone, and an object detector."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.models._features import FeatureGetterNet
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from mmt_models.common.errors import UserError
from mmt_models.common.hub import from_pretrained
from mmt_models.features.encoders import WHOLE_VIEW

CELL_PIXELS = 16  # A grid comes from the last stage with cells this small: res4f in a ResNet-50.
MOST_REGIONS = 10
LEAST_CONFIDENCE = 0.5
MOST_OVERLAP = 0.5  # On a small input, DETR reports one object several times.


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
