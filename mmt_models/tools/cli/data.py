"""The commands that make a corpus or a feature store."""

from argparse import ArgumentTypeError, Namespace
from dataclasses import fields

import mmt_models
from mmt_models.tools.cli import arguments as a

KINDS = ["grid", "pooled", "regions", "crops"]
FORMATS = ["multi30k", "mm-dccn", "fairseq-mmt", "multimodal-nmt", "bottom-up", "npy"]


def pixels(text: str) -> int:
    if not 32 <= a.count(text) <= 2_048:
        raise ArgumentTypeError(f"expected 32 to 2048 pixels, got {text}")
    return int(text)


@a.command(
    a.required_path("--data", "a folder of <split>.<language> files, or multi30k/dataset's clone"),
    a.required("--source", "language, such as en"),
    a.required("--target", "language, such as de"),
    a.required_path("--out", "the corpus folder to make"),
    a.option("--hide", "source words to hide: colours, people, nouns or a file", metavar="WORDS"),
    a.flag("--raw", "keep the text as it is written, with its capitals, and do not tokenise it"),
    a.path("--source-captions", "more captions to restore: a picture, a tab and a caption a line"),
    a.path("--target-captions", "the same, in the target's language"),
)
def prepare(args: Namespace) -> None:
    """make a corpus from parallel text"""
    options = a.keywords(args, "raw", "hide", "source_captions", "target_captions")
    mmt_models.prepare(args.data, args.source, args.target, args.out, **options)


@a.command(
    a.required_path("--images", "a folder or zip file of pictures"),
    a.required("--kind", "the kind of feature", choices=KINDS),
    a.required_path("--out", "the store's folder"),
    a.option("--backbone", "a model of timm or transformers; by default resnet50.a1_in1k"),
    a.option("--size", "the backbone's input; by default its own", type=pixels),
    a.flag("--crop", "the backbone sees its own central crop, and not the whole picture"),
    a.option("--detector", "a DETR of transformers; by default facebook/detr-resnet-50"),
    a.option("--detector-size", "the detector's input; by default 224", type=pixels),
    a.path("--regions", "for crops: take the boxes from this store"),
    a.DEVICE,
)
def features(args: Namespace) -> None:
    """extract visual features into a store, or add to one"""
    names = "backbone", "size", "crop", "detector", "detector_size", "regions", "device"
    mmt_models.extract_features(args.images, args.kind, args.out, **a.keywords(args, *names))


@a.command(
    a.path("file", "a .npy, .pth, .hdf5 or .tsv file"),
    a.required(
        "--format",
        "the toolkit that wrote it",
        choices=FORMATS,
        type=lambda name: name.lower().replace("_", "-"),
    ),
    a.required_path("--image-list", "the picture of each row; for bottom-up, those to import"),
    a.required_path("--out", "the store to make or add to"),
    a.option("--axes", "for npy: n pictures, c channels, h w rows and columns, t items"),
    a.option("--kind", "by default pooled, or with items grid", choices=KINDS),
    a.option("--items", "keep only each picture's first items", type=a.count),
    a.path("--mask", "[pictures, items]; by default where the format has it"),
    a.option("--mask-means", "for npy: what a 1 marks", choices=["present", "padding"]),
    a.path("--class-names", "for regions that are class distributions"),
    a.path("--vocabulary", "for mm-dccn: the word of each id, from 0"),
)
def import_(args: Namespace) -> None:
    """make another toolkit's feature file usable as a store"""
    from mmt_models.tools.features.importers import Source, import_features

    source = Source(**a.keywords(args, *(key.name for key in fields(Source))))
    import_features(source, args.format, args.image_list, args.out)
