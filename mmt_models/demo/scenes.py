"""A generated English-German corpus whose German names colours that only the picture shows.

Each picture holds several objects of different shapes and colours. The English mentions one or two
by shape alone, so their colours can be translated only by finding the right objects.
"""

from itertools import pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from mmt_models.common.errors import UserError
from mmt_models.common.writing import atomic, encode_lines, write_file
from mmt_models.data.store import FeatureSpec, FeatureStore

CELLS_ACROSS, CELL_PIXELS, MOST_OBJECTS = 4, 8, 5
_y, _x = np.mgrid[:CELL_PIXELS, :CELL_PIXELS] - (CELL_PIXELS - 1) / 2
_radius, _square = np.hypot(_x, _y), np.maximum(abs(_x), abs(_y))

# English: the German, all masculine so that the adjectives end alike, and the drawing.
SHAPES = {
    "circle": ("kreis", _radius < 3.6),
    "ring": ("ring", (_radius > 2.2) & (_radius < 3.6)),
    "dot": ("punkt", _radius < 1.7),
    "frame": ("rahmen", _square > 3),
    "bar": ("balken", abs(_y) < 1),
    "post": ("pfosten", abs(_x) < 1),
    "wedge": ("keil", _y > _x),
    "stripe": ("streifen", abs(_x + _y) < 1.5),
}
COLOURS = {
    "red": ("roten", (1, 0, 0)),
    "green": ("grünen", (0, 1, 0)),
    "blue": ("blauen", (0, 0, 1)),
    "yellow": ("gelben", (1, 1, 0)),
    "violet": ("violetten", (1, 0, 1)),
    "white": ("weißen", (1, 1, 1)),
}
SUBJECTS = {
    "a man": "ein mann",
    "a woman": "eine frau",
    "a child": "ein kind",
    "a boy": "ein junge",
    "a girl": "ein mädchen",
    "the teacher": "der lehrer",
    "the painter": "die malerin",
    "the robot": "der roboter",
}
VERBS = {
    "sees": "sieht",
    "finds": "findet",
    "draws": "zeichnet",
    "moves": "bewegt",
    "touches": "berührt",
    "takes": "nimmt",
}
ADVERBS = {"": "", "today": "heute", "now": "jetzt", "often": "oft", "again": "wieder"}
CLASSES = [f"{colour} {shape}" for colour, shape in product(COLOURS, SHAPES)]
SPLIT_SIZES = {"train": 6_000, "val": 100, "test": 400}
SAVED_PICTURES = 6


class Scene(NamedTuple):
    english: str
    german: str
    objects: list[tuple[str, str, int]]  # colour, shape, cell


def invent_scene(random: np.random.Generator) -> Scene:
    count = random.integers(3, MOST_OBJECTS + 1)
    shapes, colours = (random.permutation(list(x))[:count].tolist() for x in (SHAPES, COLOURS))
    cells = random.permutation(CELLS_ACROSS**2)[:count].tolist()
    subject, verb, adverb = (str(random.choice(list(x))) for x in (SUBJECTS, VERBS, ADVERBS))
    mentioned = list(zip(colours, shapes, strict=True))[: random.integers(1, 3)]
    things = " and ".join(f"the {shape}" for _, shape in mentioned)
    dinge = " und ".join(f"den {COLOURS[c][0]} {SHAPES[shape][0]}" for c, shape in mentioned)
    english = f"{subject} {verb} {things} {adverb}".strip() + "."
    german = " ".join(f"{SUBJECTS[subject]} {VERBS[verb]} {ADVERBS[adverb]} {dinge}.".split())
    objects = sorted(zip(colours, shapes, cells, strict=True), key=lambda one: one[2])
    return Scene(english, german, objects)


def draw_grid(scene: Scene, random: np.random.Generator) -> np.ndarray:
    """The picture's pixels, with some noise, as [cells, pixels of a cell]."""
    cells = random.normal(0, 0.05, (CELLS_ACROSS**2, CELL_PIXELS, CELL_PIXELS, 3))
    for colour, shape, cell in scene.objects:
        cells[cell] += SHAPES[shape][1][..., None] * np.array(COLOURS[colour][1])
    return cells.reshape(len(cells), -1)


def write_new(folder: Path, name: str, content: bytes) -> None:
    if (path := folder / name).exists() and path.read_bytes() != content:
        raise UserError(f"{path} is not the demo's own. Choose another --out.")
    write_file(folder, name, content)


def save_picture(grid: np.ndarray, folder: Path, name: str) -> None:
    cells = grid.reshape(CELLS_ACROSS, CELLS_ACROSS, CELL_PIXELS, CELL_PIXELS, 3)
    pixels = cells.transpose(0, 2, 1, 3, 4).reshape(CELLS_ACROSS * CELL_PIXELS, -1, 3)
    picture = Image.fromarray((pixels.clip(0, 1) * 255).astype(np.uint8))
    with atomic(folder, name) as file:
        picture.resize((256, 256), Image.Resampling.NEAREST).save(file, "PNG")


def detect_regions(scene: Scene, random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """What a fairly sure detector would say: class distributions, a mask and boxes."""
    classes, boxes = np.zeros((MOST_OBJECTS, len(CLASSES))), np.zeros((MOST_OBJECTS, 4), np.float32)
    for region, (colour, shape, cell) in enumerate(scene.objects):
        classes[region] = 0.2 * random.dirichlet(np.ones(len(CLASSES)))
        classes[region, CLASSES.index(f"{colour} {shape}")] += 0.8
        row, column = divmod(cell, CELLS_ACROSS)
        boxes[region] = np.array([column, row, column + 1, row + 1]) / CELLS_ACROSS
    return classes, np.arange(MOST_OBJECTS) < len(scene.objects), boxes


def generate(folder: Path, sizes: dict[str, int] = SPLIT_SIZES) -> dict[str, list[Scene]]:
    """Writes `text`, a store of each kind, and the first test `pictures`. No sentence recurs."""
    random = np.random.default_rng(0)
    by_sentence: dict[str, Scene] = {}
    while len(by_sentence) < sum(sizes.values()):
        scene = invent_scene(random)
        by_sentence.setdefault(scene.english, scene)
    # Short sentences run out first, so the order of invention would leave few for testing.
    invented = list(by_sentence.values())
    scenes = [invented[i] for i in random.permutation(len(invented))]

    origin = {"generator": "mmt demo"}
    specs = (
        FeatureSpec("grid", CELLS_ACROSS**2, 3 * CELL_PIXELS**2, origin=origin),
        FeatureSpec("regions", MOST_OBJECTS, len(CLASSES), CLASSES, origin),
        FeatureSpec("pooled", 1, len(CLASSES), origin=origin),
        FeatureSpec("crops", 1 + MOST_OBJECTS, len(CLASSES), origin=origin),
    )
    stores = {spec.kind: FeatureStore(folder / spec.kind, spec) for spec in specs}
    splits = {}
    for split, size in sizes.items():
        splits[split], scenes = scenes[:size], scenes[size:]
        names = [f"{split}-{number}" for number in range(size)]
        english, german, _ = zip(*splits[split], strict=True)
        for suffix, lines in (("en", english), ("de", german), ("images", names)):
            write_new(folder, f"text/{split}.{suffix}", encode_lines(lines))
        pixels = np.stack([draw_grid(scene, random) for scene in splits[split]])
        detections = [detect_regions(scene, random) for scene in splits[split]]
        classes, mask, boxes = map(np.stack, zip(*detections, strict=True))
        whole = classes.sum(1, keepdims=True)  # The picture as a whole is all of its objects.
        crop_mask = np.pad(mask, ((0, 0), (1, 0)), constant_values=True)
        for kind, values, extras in (
            ("grid", pixels, {}),
            ("regions", classes, {"mask": mask, "boxes": boxes}),
            ("pooled", whole, {}),
            ("crops", np.concatenate([whole, classes], axis=1), {"mask": crop_mask}),
        ):
            if names[0] not in stores[kind]:
                stores[kind].add(names, values.astype(np.float16), None, **extras)
        for name, grid in zip(names[: SAVED_PICTURES * (split == "test")], pixels, strict=False):
            save_picture(grid, folder, f"pictures/{name}.png")
    return splits


def colour_accuracy(scenes: list[Scene], translations: list[str]) -> float:
    """The share of the references' colour words that stand before the right noun."""
    colour_words = {german for german, _ in COLOURS.values()}

    def phrases(sentence: str) -> list[tuple[str, str]]:
        words = sentence.rstrip(". ").split()
        return [pair for pair in pairwise(words) if pair[0] in colour_words]

    hits = []
    for scene, translation in zip(scenes, translations, strict=True):
        said = {noun: colour for colour, noun in phrases(translation)}
        hits += [said.get(noun) == colour for colour, noun in phrases(scene.german)]
    return sum(hits) / len(hits)
