"""Tensors in a safetensors file, with a digest of its content."""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mmt_models.common.errors import UserError
from mmt_models.common.writing import write_file

# All metadata is one JSON entry, since safetensors writes several in random order. Files of
# format 1 have neither this entry nor a digest.
ENTRY, DIGEST = "mmt", "sha256"


class DamagedTensors(UserError):
    pass


class Saved(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


def tensors_digest(tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(save(_separate(tensors))).hexdigest()


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    # safetensors refuses tensors that share memory.
    layout = torch.contiguous_format
    return {name: x.to("cpu", copy=True, memory_format=layout) for name, x in tensors.items()}


def _content_digest(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    """It does not depend on the order in which a version of safetensors lays tensors out."""
    total = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, x in sorted(tensors.items()):
        total.update(name.encode())
        total.update(x.flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def save_tensors(
    folder: Path, name: str, tensors: dict[str, Tensor], metadata: dict[str, str]
) -> None:
    copies = _separate(tensors)
    entry = json.dumps(metadata | {DIGEST: _content_digest(copies, metadata)})
    write_file(folder, name, save(copies, {ENTRY: entry}))


def load_tensors(path: Path) -> Saved:
    try:
        content = path.read_bytes()
        tensors = {name: x.clone() for name, x in load(content).items()}
        # The file begins with the length of its JSON header.
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = header.get("__metadata__") or {}
        metadata = dict(json.loads(metadata[ENTRY])) if ENTRY in metadata else metadata
    except (SafetensorError, FileNotFoundError, ValueError, TypeError) as error:
        raise DamagedTensors(f"{path} is missing or damaged ({error}). Copy it again.") from None
    if (wanted := metadata.pop(DIGEST, None)) and wanted != _content_digest(tensors, metadata):
        raise DamagedTensors(f"{path} is damaged (its digest does not match). Copy it again.")
    return Saved(tensors, metadata)
