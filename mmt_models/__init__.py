"""Translation of a sentence with the help of its picture, on capsroute's kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from mmt_models.common.errors import UserError as UserError
from mmt_models.common.errors import explain_missing_extra

if TYPE_CHECKING:
    from mmt_models.analysis.evaluation import evaluate as evaluate
    from mmt_models.analysis.traces import routing_weights as routing_weights
    from mmt_models.api import extract_features as extract_features
    from mmt_models.api import train as train
    from mmt_models.common.hub import explain_load as explain_load
    from mmt_models.common.hub import from_pretrained as from_pretrained
    from mmt_models.common.settings import Settings as Settings
    from mmt_models.common.settings import section as section
    from mmt_models.data.batches import Batch as Batch
    from mmt_models.data.tokenizer import Tokenizer as Tokenizer
    from mmt_models.engine.translator import Translator as Translator
    from mmt_models.engine.translator import load as load
    from mmt_models.features.arrays import write_features as write_features
    from mmt_models.models.base import DataSpec as DataSpec
    from mmt_models.models.base import EncoderOut as EncoderOut
    from mmt_models.models.base import Losses as Losses
    from mmt_models.models.base import Model as Model
    from mmt_models.models.fusion import MultimodalTransformer as MultimodalTransformer
    from mmt_models.models.fusion import PictureReader as PictureReader
    from mmt_models.models.fusion import add_reader as add_reader
    from mmt_models.models.layers import Attention as Attention
    from mmt_models.models.layers import Standardize as Standardize
    from mmt_models.models.layers import StandardizedLinear as StandardizedLinear
    from mmt_models.models.layers import masked_mean as masked_mean
    from mmt_models.models.readers import AdditiveAttentionReader as AdditiveAttentionReader
    from mmt_models.models.readers import CrossAttentionReader as CrossAttentionReader
    from mmt_models.models.readers import Reader as Reader
    from mmt_models.models.recurrent import BidirectionalGRU as BidirectionalGRU
    from mmt_models.models.recurrent import RecurrentModel as RecurrentModel
    from mmt_models.models.registry import add_system as add_system
    from mmt_models.models.search import Hypothesis as Hypothesis
    from mmt_models.models.transformer import Transformer as Transformer
    from mmt_models.preprocess.prepare import prepare as prepare

_EXPORTS = {
    "analysis.evaluation": ["evaluate"],
    "analysis.traces": ["routing_weights"],
    "api": ["extract_features", "train"],
    "common.errors": ["UserError"],
    "common.hub": ["explain_load", "from_pretrained"],
    "common.settings": ["Settings", "section"],
    "data.batches": ["Batch"],
    "data.tokenizer": ["Tokenizer"],
    "engine.translator": ["Translator", "load"],
    "features.arrays": ["write_features"],
    "models.base": ["DataSpec", "EncoderOut", "Losses", "Model"],
    "models.fusion": ["MultimodalTransformer", "PictureReader", "add_reader"],
    "models.layers": [
        "Attention",
        "Standardize",
        "StandardizedLinear",
        "masked_mean",
    ],
    "models.readers": ["AdditiveAttentionReader", "CrossAttentionReader", "Reader"],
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
