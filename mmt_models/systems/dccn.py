"""The systems of Lin et al. 2020: two attention baselines, DCCN, and its ablations."""

from mmt_models import CrossAttentionReader, add_reader, add_system
from mmt_models import MultimodalTransformer as DCCN

BOTH = "grid", "regions"

add_reader("encoder-attention", CrossAttentionReader, BOTH, place="encoder-sublayer")
add_reader("doubly-attention", CrossAttentionReader, BOTH, place="decoder-sublayers")
add_system("dccn", DCCN, base="transformer", parts=DCCN.parts, reads=BOTH)
add_system("dccn-global", DCCN, base="dccn", reads=["grid"])
add_system("dccn-regional", DCCN, base="dccn", reads=["regions"])
for name, preset in {
    "dccn-attend-regions": {"regions_reader": "attention"},
    "dccn-attend-grid": {"grid_reader": "attention"},
    "dccn-attend-both": {"grid_reader": "attention", "regions_reader": "attention"},
    "dccn-unguided": {"grid_reader": "agreement", "regions_reader": "agreement"},
}.items():
    add_system(name, DCCN, base="dccn", preset=preset)
