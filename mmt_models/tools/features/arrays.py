"""A feature store from the user's own arrays."""

import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mmt_models.engine.files import StrPath, first_few
from mmt_models.engine.store import FeatureStore, picture_key
from mmt_models.models.base import KINDS, FeatureSpec
from mmt_models.models.errors import UserError

RECENT_STORES = 8
_RECENT: dict[Path, FeatureStore] = {}
_TURN = threading.Lock()


def write_features(
    out: StrPath,
    kind: str,
    names: Sequence[str],
    values: Any,
    *,
    mask: Any = None,
    boxes: Any = None,
    class_names: Sequence[str] = (),
) -> None:
    """Adds pictures to the store at `out`. Call it once for each portion of a large set.

    Args:
        kind: "grid", "pooled", "regions" or "crops".
        names: each picture's name. Its folder and extension are no part of its key.
        values: an array or tensor [pictures, items, width]; if pooled, [pictures, width].
        mask: [pictures, items] bool, True where the item is present.
        boxes: [pictures, items, 4]: left, top, right and bottom, as fractions of the picture.
        class_names: if given, each region is a distribution over these.
    """
    if kind not in KINDS:
        raise UserError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
    given = {"values": values, "mask": mask, "boxes": boxes}
    arrays: dict[str, Any] = {part: _as_array(x) for part, x in given.items() if x is not None}
    if kind == "pooled" and arrays["values"].ndim == 2:
        arrays["values"] = arrays["values"][:, None]
    shape = arrays["values"].shape
    is_valid = len(shape) == 3 and shape[0] == len(names) and 0 not in shape
    if not is_valid or (kind == "pooled" and shape[1] > 1):
        axes = "width" if kind == "pooled" else "items, width"
        raise UserError(f"values must have the shape [{len(names)}, {axes}], not {list(shape)}.")
    for part, wanted in (("mask", shape[:2]), ("boxes", (*shape[:2], 4))):
        if part in arrays and arrays[part].shape != wanted:
            found = list(arrays[part].shape)
            raise UserError(f"{part} must have the shape {list(wanted)}, not {found}.")
    present = arrays.get("mask", np.ones(shape[:2], bool))
    if present.dtype != bool:
        raise UserError("mask must be bool, with True where the item is present.")
    if not np.isfinite(arrays["values"][present]).all():
        raise UserError("values must be finite, except where they are masked.")
    if "boxes" in arrays and not (abs(arrays["boxes"][present] - 0.5) <= 0.5).all():
        raise UserError("boxes must be fractions of the picture, from 0 to 1, not pixels.")
    if len(class_names) and (kind != "regions" or len(class_names) != shape[2]):
        raise UserError(f"class_names is for regions, and must name each of {shape[2]} classes.")

    spec = FeatureSpec(kind, shape[1], shape[2], list(map(str, class_names)), {"format": "arrays"})
    keys = Counter(map(picture_key, names))
    with _TURN:
        store = _open(Path(out).absolute(), spec)
        if taken := [repr(k) for k, count in keys.items() if count > 1 or not k or k in store]:
            raise UserError(
                f"These names are blank, repeated or already in {out}: {first_few(taken)}."
            )
        store.add(names, **arrays)


def _open(folder: Path, spec: FeatureSpec) -> FeatureStore:
    """A recent store is only refreshed. Reading all its names at each call would be quadratic."""
    store = _RECENT.pop(folder, None)
    if store is None:
        store = FeatureStore(folder, spec)
    store.refresh(spec)
    _RECENT[folder] = store
    if len(_RECENT) > RECENT_STORES:
        del _RECENT[next(iter(_RECENT))]
    return store


def _as_array(x: Any) -> np.ndarray:
    if isinstance(x, torch.Tensor):
        x = (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)
    x = np.asarray(x)
    return x if x.dtype in (bool, np.float16) else x.astype(np.float32, copy=False)
