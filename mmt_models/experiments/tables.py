"""The tables of Lin et al. 2020 and Toyama et al. 2016: their rows, setting and figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Entry:
    """One row. Its figures go with the table's splits."""

    model: str
    bleu: Sequence[float] = ()
    meteor: Sequence[float] = ()
    name: str = ""  # if it is not the model's
    settings: Mapping[str, Any] = field(default_factory=dict)
    parent: str | None = None  # the row whose run it starts from

    @property
    def label(self) -> str:
        return self.name or self.model


class Paper(NamedTuple):
    recipe: str
    seeds: int
    features: dict[str, str]  # what it reads of each kind
    departures: list[str]  # that no option removes


class PublishedTable(NamedTuple):
    title: str
    paper: Paper
    languages: str
    splits: tuple[str, ...]
    baselines: tuple[str, ...]
    entries: list[Entry]


TRAINING_PAIRS = 29_000
LIN = Paper(
    "paper",
    3,
    {
        "grid": "ResNet-50's res4f, 196 x 1,024, as published with Multi30K",
        "regions": "10 regions from a detector of Visual Genome's 1,600 classes",
    },
    [
        "The paper gives no warm-up, length of run or rule for checkpoints; ours are the recipe's.",
        "The paper selects models by METEOR, which is not used for that here.",
        "The paper does not say how a region's class name becomes a vector; ours is a mean of its "
        "subwords' embeddings.",
    ],
)
TOYAMA = Paper(
    "toyama",
    1,
    {
        "pooled": "VGG-19's fc7, 4,096 wide",
        "crops": "VGG-19's fc7, 4,096 wide, of the picture and of objects found by Fast R-CNN",
    },
    [
        "The paper gives no number of merges, and does not say how W_g grows in the last stage.",
        "The rows nmt+1 and nmt+2 are our controls: nmt, trained on for one and two more stages.",
    ],
)
_TESTS = "test_2016_flickr", "test_2017_flickr", "test_2017_mscoco"
_BASELINES = "transformer", "encoder-attention", "doubly-attention"
_DCCN = Entry("dccn", (39.7, 31.0, 26.7), (56.8, 49.9, 45.7))

TABLES = {
    "lin-1": PublishedTable(
        "Lin et al. 2020, Table 1",
        LIN,
        "en-de",
        _TESTS,
        _BASELINES,
        [
            Entry("transformer", (38.4, 29.4, 25.3), (56.0, 48.8, 44.4)),
            Entry("encoder-attention", (39.0, 29.9, 26.0), (56.6, 49.5, 45.5)),
            Entry("doubly-attention", (38.7, 30.4, 25.5), (56.4, 49.1, 44.7)),
            _DCCN,
        ],
    ),
    "lin-2": PublishedTable(
        "Lin et al. 2020, Table 2",
        LIN,
        "en-de",
        _TESTS,
        ("dccn",),
        [
            _DCCN,
            Entry("dccn-global", (39.2, 30.1, 25.6), (56.5, 49.1, 44.3)),
            Entry("dccn-regional", (39.1, 29.9, 26.1), (56.6, 48.8, 44.8)),
            Entry("dccn-attend-regions", (39.4, 30.2, 26.1), (56.7, 49.4, 45.0)),
            Entry("dccn-attend-grid", (39.3, 30.0, 26.3), (56.8, 49.3, 45.1)),
            Entry("dccn-attend-both", (38.9, 29.8, 25.9), (56.3, 48.8, 44.7)),
            Entry("dccn-unguided", (39.3, 30.3, 26.1), (56.5, 49.4, 45.0)),
        ],
    ),
    "lin-3": PublishedTable(
        "Lin et al. 2020, Table 3",
        LIN,
        "en-fr",
        _TESTS,
        _BASELINES,
        [
            Entry("transformer", (60.1, 53.3, 44.2), (75.5, 69.7, 64.2)),
            Entry("encoder-attention", (60.4, 53.8, 44.6), (75.7, 69.9, 64.5)),
            Entry("doubly-attention", (60.3, 53.6, 44.9), (75.5, 70.0, 64.4)),
            Entry("dccn", (61.2, 54.3, 45.4), (76.4, 70.3, 65.0)),
        ],
    ),
    "lin-sweep": PublishedTable(
        "Lin et al. 2020, the sweep over J and iterations (it publishes no figures)",
        LIN._replace(seeds=1),
        "en-de",
        ("val",),
        ("dccn-j1-i3",),
        [
            Entry("dccn", name=f"dccn-j{J}-i{n}", settings={"num_outputs": J, "iterations": n})
            for J in (1, 2, 3)
            for n in (1, 2, 3, 4)
        ],
    ),
    "toyama-1": PublishedTable(
        "Toyama et al. 2016, Table 1",
        TOYAMA,
        "en-de",
        ("val", "test_2016_flickr"),
        ("nmt", "nmt+2"),
        [
            Entry("nmt", (35.8, 33.1), (51.5, 50.5)),
            Entry("nmt", name="nmt+1", parent="nmt"),
            Entry("nmt", name="nmt+2", parent="nmt+1"),
            Entry("vnmt", (37.0, 34.9), (52.2, 51.1), parent="nmt"),
            Entry("g", (34.5, 36.5), (50.6, 52.4), parent="vnmt"),
            Entry("g+o-avg", (35.7, 35.8), (51.8, 51.8), parent="vnmt"),
            Entry("g+o-rnn", (35.9, 34.9), (51.8, 51.0), parent="vnmt"),
            Entry("g+o-txt", (36.6, 35.1), (52.6, 51.7), parent="vnmt"),
        ],
    ),
}
