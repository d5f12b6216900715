"""`mmt demo`: the kernel's speed, then a task that only the picture can solve.

Each generated picture holds several objects of different shapes and colours. The English mentions
one or two by shape alone, so their colours can be translated only by finding the right objects.
"""

import tempfile
import time
from itertools import pairwise, product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import capsroute
from mmt_models import load, prepare, train
from mmt_models.engine.devices import find_device
from mmt_models.engine.files import atomic, encode_lines, write_file
from mmt_models.engine.store import FeatureStore
from mmt_models.models.base import FeatureSpec
from mmt_models.models.errors import UserError
from mmt_models.tools.analysis.page import sentences_of_split, write_page

TEXT_ONLY_STEPS = 400  # It has learnt all that it can well before this.
# The loss rests on a plateau until routing finds the objects, and how long depends on the seed.
# With these settings, the validation loss has left it after 300 updates.
DCCN_SETTINGS = {"gated_ones": 32, "seed": 3, "max_steps": 1_000}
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


def run_demo(out: Path | None, device_name: str | None) -> None:
    device = find_device(device_name)
    show_speed(device)
    with tempfile.TemporaryDirectory() as scratch:
        folder, page = out or Path(scratch), (out or Path()) / "mmt-demo.html"
        show_translation(folder, device)
        translator = load(folder / "dccn", device=device)
        sentences = sentences_of_split(translator, None, "test")
        write_page(page, translator, sentences, folder / "pictures", SAVED_PICTURES)
    print(f"\nOpen {page} to see where the model looked for each word.")


def show_speed(device: torch.device) -> None:
    B, T, N, D = 232, 16, 196, 256
    routing = capsroute.ContextRouting(D, D, device=device)
    torch.nn.init.xavier_uniform_(routing.gate_weight)
    context, capsules = (torch.randn(B, n, D, device=device, requires_grad=True) for n in (T, N))
    chosen = routing.chosen_backend()
    times: dict[Any, list[float]] = {chosen: [], "reference": []}
    for _ in range(6):
        for routing.backend, record in times.items():
            start = time.perf_counter()
            loss = routing(context, capsules).sum()
            torch.autograd.grad(loss, [context, capsules, *routing.parameters()])[0][0, 0, 0].item()
            record.append(time.perf_counter() - start)
    ours, plain = (median(times[name][1:]) * 1e3 for name in (chosen, "reference"))
    print(f"Routing on {device} uses the back end {chosen!r}.")
    print(f"Forward and backward, {B} sentences of {T} tokens over {N} capsules of width {D}:")
    print(f"  plain PyTorch, eager {plain:7.1f} ms")
    if chosen != "reference":
        print(f"  {chosen:20} {ours:7.1f} ms   {plain / ours:.1f}x as fast")
    print("`pytest benchmarks/` also measures against torch.compile.\n", flush=True)


def show_translation(folder: Path, device: torch.device) -> None:
    print("The sentences and pictures below are generated. Each picture holds 3 to 5 coloured")
    print("shapes. The English leaves the colours out, and the German names them.\n", flush=True)
    scenes = generate(folder)["test"]
    prepare(folder / "text", "en", "de", corpus := folder / "corpus")
    stores = [folder / "grid", folder / "regions"]
    short = {"max_steps": TEXT_ONLY_STEPS}
    train(corpus, "transformer", "demo", folder / "transformer", settings=short, device=device)
    train(corpus, "dccn", "demo", folder / "dccn", stores, DCCN_SETTINGS, device=device)

    sentences, pictures = [s.english for s in scenes], [f"test-{i}" for i in range(len(scenes))]
    outputs = {
        "transformer": load(folder / "transformer", device=device).translate(sentences),
        "dccn": load(folder / "dccn", device=device).translate(sentences, pictures),
    }
    for i, scene in enumerate(scenes[:3]):
        print(f"\n  {'picture':12} {', '.join(f'{c} {shape}' for c, shape, _ in scene.objects)}")
        print(f"  {'source':12} {scene.english}\n  {'reference':12} {scene.german}")
        for model, output in outputs.items():
            print(f"  {model:12} {output[i]}")
    print(f"\nColours right in {len(scenes)} unseen sentences (chance {1 / len(COLOURS):.0%}):")
    for model, output in outputs.items():
        print(f"  {model:12} {colour_accuracy(scenes, output):6.1%}")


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
