"""Translation of a sentence with the help of its picture, on capsroute's kernels."""

import importlib
from typing import TYPE_CHECKING, Any

# ruff: noqa: F401  (It cannot read an __all__ that is computed.)
from mmt_models.common.errors import UserError, explain_missing_extra

if TYPE_CHECKING:
    from mmt_models.analysis.evaluation import evaluate
    from mmt_models.analysis.traces import routing_weights
    from mmt_models.api import extract_features, train
    from mmt_models.common.settings import Settings, section
    from mmt_models.data.batches import Batch
    from mmt_models.data.tokenizer import Tokenizer
    from mmt_models.engine.translator import Translator, load
    from mmt_models.features.arrays import write_features
    from mmt_models.models.base import DataSpec, EncoderOut, Losses, Model
    from mmt_models.models.fusion import MultimodalTransformer, PictureReader, add_reader
    from mmt_models.models.layers import Attention, masked_mean
    from mmt_models.models.readers import CrossAttentionReader, Reader
    from mmt_models.models.recurrent import BidirectionalGRU, RecurrentModel
    from mmt_models.models.registry import add_system
    from mmt_models.models.search import Hypothesis
    from mmt_models.models.transformer import Transformer
    from mmt_models.preprocess.prepare import prepare

_EXPORTS = {
    "analysis.evaluation": ["evaluate"],
    "analysis.traces": ["routing_weights"],
    "api": ["extract_features", "train"],
    "common.errors": ["UserError"],
    "common.settings": ["Settings", "section"],
    "data.batches": ["Batch"],
    "data.tokenizer": ["Tokenizer"],
    "engine.translator": ["Translator", "load"],
    "features.arrays": ["write_features"],
    "models.base": ["DataSpec", "EncoderOut", "Losses", "Model"],
    "models.fusion": ["MultimodalTransformer", "PictureReader", "add_reader"],
    "models.layers": ["Attention", "masked_mean"],
    "models.readers": ["CrossAttentionReader", "Reader"],
    "models.recurrent": ["BidirectionalGRU", "RecurrentModel"],
    "models.registry": ["add_system"],
    "models.search": ["Hypothesis"],
    "models.transformer": ["Transformer"],
    "preprocess.prepare": ["prepare"],
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `mmt --help` quick, and working without the extras.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing_extra():
        if _MODULES[name].startswith(("api", "engine", "models")):
            importlib.import_module(f"{__name__}.systems")  # It adds the built-in systems.
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
