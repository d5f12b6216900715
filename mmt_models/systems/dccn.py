"""The systems of Lin et al. 2020: two attention baselines, DCCN, and its ablations."""

from functools import partial

from mmt_models import CrossAttentionReader, add_system
from mmt_models import MultimodalTransformer as DCCN

BOTH = "grid", "regions"

for name, place in (("encoder", "encoder-sublayer"), ("doubly", "decoder-sublayers")):
    add_system(
        f"{name}-attention",
        partial(DCCN, reader=CrossAttentionReader, place=place),
        base="transformer",
        settings=[CrossAttentionReader.settings_class],
        reads=BOTH,
        also_reads=[["grid"]],
    )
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
