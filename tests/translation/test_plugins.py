"""The seams: a user's own reader, system and tokenizer. One of them is in examples/."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mmt_models
from mmt_models import (
    Hypothesis,
    Losses,
    Model,
    Reader,
    Tokenizer,
    Transformer,
    UserError,
    add_reader,
    add_system,
    load,
)
from mmt_models.engine.files import read_lines
from mmt_models.engine.systems import SYSTEMS
from tests.programs import ROOT, python
from tests.translation.conftest import NAMES, PAIRS, metrics

PLUGIN = "--plugin", ROOT / "examples/gated_fusion.py"


@pytest.mark.trains
def test_gated_fusion_learns_and_works_in_every_command(mmt, command, data, run):
    assert command("gated-fusion", "pooled").is_refusal("no model gated-fusion")
    pace = {"max_steps": 100, "validate_every": 10, "learning_rate": 0.02}
    assert command("gated-fusion", "pooled", options=PLUGIN, **pace).status == 0
    assert metrics(run)[-1]["train_nll"] < metrics(run)[0]["train_nll"] / 2

    lines = "--input", data / "text/test.en", "--image-list", data / "text/test.images"
    scored = "--hyp", data / "text/test.de"
    for name, *options in (["test"], ["probe"], ["translate", *lines], ["score", *lines, *scored]):
        del SYSTEMS["gated-fusion"]  # as in a new process
        assert mmt(name, run, *options).is_refusal("needs the plug-in gated_fusion.py", "--plugin")
        outcome = mmt(name, run, *options, *PLUGIN)
        assert outcome.status == 0 and outcome.out
    assert mmt("score", run, *lines[:2], *scored, *PLUGIN).out != outcome.out
    assert mmt("show", run, *lines, "--out", run / "page.html", *PLUGIN).is_refusal(
        "no context-guided"
    )


@pytest.mark.parametrize(
    "path",
    sorted((ROOT / "mmt_models/models/baselines").glob("[!_]*.py")),
    ids=lambda path: path.stem,
)
def test_a_baseline_uses_only_public_names(path):
    used = set(re.findall(r"\bmmt\.(\w+)", path.read_text(encoding="utf-8")))
    assert used and used <= set(mmt_models.__all__)


def test_every_public_name_is_there_and_the_systems_come_with_the_first():
    assert all(getattr(mmt_models, name) for name in mmt_models.__all__)
    python("-c", "from mmt_models import add_system; add_system('mine', print, base='g+o-rnn')")


@pytest.mark.parametrize(
    ("number", "options", "term"),
    [
        (0, ["my-reader", "--features=grid", "--set=strength=0.1"], "nll"),
        (1, ["penalised"], "size"),
    ],
)
def test_the_plugins_in_the_manual(project, number, options, term):
    manual = (ROOT / "docs/mmt/plugins.md").read_text(encoding="utf-8")
    Path("mine.py").write_text(re.findall(r"(?s)```python\n(.*?)```", manual)[number])
    assert project.train("run", "--plugin=mine.py", "--model", *options).status == 0
    assert metrics(Path("run"))[0][f"val_{term}"] > 0 and "BLEU" in project("test run").out


@dataclass(frozen=True)
class ShiftSettings:
    shift: float = 0.0
    note: str = "any text"


class Shift(Reader):
    """It has tied weights and a whole-number buffer, which a run must save and average."""

    settings_class = ShiftSettings

    def __init__(self, feature_width, width, settings):
        super().__init__(feature_width, width, settings)
        self.project = self.again = nn.Linear(feature_width, width)
        self.shift, self.note = settings["shift"], settings["note"]
        self.register_buffer("updates", torch.tensor(0))
        self.register_buffer("items", torch.tensor(0))

    def calibrate_items(self, items):
        self.items += len(items)

    def forward(self, states, seen, mask):
        self.updates += self.training
        return states + self.shift * self.project(seen).sum(1, keepdim=True)


@pytest.mark.parametrize("place", ["decoder", "encoder", "encoder-sublayer", "decoder-sublayers"])
def test_a_reader_with_settings_of_its_own_at_each_place(project, place):
    add_reader("mine", Shift, ["grid"], place=place)
    mine, pace = ("--model", "mine", "--features=grid"), {"average": 2, "validate_every": 1}
    assert project.train("run", *mine, iterations=2).is_refusal("iterations", "no effect")
    assert project.train("run", *mine, shift="far").is_refusal("shift", "a number")
    assert project.train("run", *mine, shift=0.5, note="a/b c", **pace).status == 0
    translator = load("run")
    (reader,) = (module for module in translator.model.modules() if isinstance(module, Shift))
    assert (reader.shift, reader.note, reader.updates, reader.items) == (0.5, "a/b c", 2, 16)
    scores = translator.score(["A dog."] * 3, ["Ein Hund."] * 3, [*NAMES[:2], None])
    assert len(set(scores)) == 3


def test_a_reader_that_declares_no_settings_may_read_any_of_the_transformers(project):
    class Curious(Reader):
        def __init__(self, feature_width, width, settings):
            super().__init__(feature_width, width, settings)
            seen.update(settings)

        def forward(self, states, seen, mask):
            return states

    seen = {}
    add_reader("mine", Curious, ["grid"], place="encoder")
    assert project.train("run", "--model", "mine", "--features=grid", iterations=2).status == 0
    wanted = {"iterations": 2, "heads": 1, "placement": "context", "grid_reader": "routing"}
    assert wanted.items() <= seen.items()


class Letters(Tokenizer):
    """Its special ids are T5's: padding also starts a sentence."""

    pad_id, start_id, end_id, suppressed_ids = 0, 0, 1, [0]

    def __init__(self, letters):
        self.letters, self.blank_ids = letters, [2 + letters.index(" ")]

    @classmethod
    def learn(cls, source, target, settings):
        return tuple(cls("".join(sorted(set("".join(lines))))) for lines in (source, target))

    @classmethod
    def from_bytes(cls, content):
        return cls(content.decode())

    def to_bytes(self):
        return self.letters.encode()

    def __len__(self):
        return 2 + len(self.letters)

    def encode(self, lines):
        return [[2 + self.letters.index(letter) for letter in line] for line in lines]

    def decode(self, tokens):
        return "".join(self.letters[token - 2] for token in tokens)


def test_a_tokenizer_with_other_special_ids_and_a_recipe_of_the_systems_own(project):
    sizes = {"layers": 1, "width": 32, "max_steps": 120, "warmup_steps": 5, "learning_rate": 0.01}
    recipes = {"by-heart": {"extends": "demo", "max_output_length": 40, **sizes}}
    add_system("mine", Transformer, base="transformer", tokenizer=Letters, recipes=recipes)
    train = "train --corpus corpus --model mine --recipe by-heart --out run"
    assert project(train, "--set=merges=5").is_refusal("merges", "no effect")
    assert project(train).status == 0
    assert load("run").translate(list(PAIRS)) == [line.lower() for line in PAIRS.values()]
    assert project.train("next", "--model", "transformer", "--from=run").is_refusal("tokenizer")


class Copier(Model):
    """It has a frozen part, which a run need not store, and translates without a beam search."""

    def __init__(self, settings, data):
        super().__init__()
        self.frozen = nn.Parameter(torch.ones(1_000), requires_grad=False)
        self.trained = nn.Parameter(torch.ones(1))

    def forward(self, batch):
        loss = (self.trained * self.frozen.mean()).square().expand(len(batch.source))
        return Losses(loss, {"nll": loss}, batch.target_mask.sum(1))

    def saved_state(self):
        return {"trained": self.trained.detach()}

    def generate(self, batch, search):
        rows = zip(batch.source, batch.source_mask, strict=True)
        return [[Hypothesis(-search.settings.beam, x[mask][:-1].tolist())] for x, mask in rows]


def test_a_system_from_nothing_with_its_own_generate_and_a_frozen_part(project):
    add_system("mine", Copier, recipes={"short": {"max_steps": 2, "validate_bleu": True}})
    train = "train --corpus corpus --model mine --recipe short --out run"
    assert project(train).status == project(train, "--set=max_steps=3").status == 0
    weights = load_file("run/model.safetensors")
    assert list(weights) == ["trained"] and weights["trained"] < 1
    assert load("run", beam=7).n_best(list(PAIRS)[:1], n=1) == [[("a dog runs.", -7)]]
    assert project("test run").status == 0
    assert read_lines(Path("run/translations/test.de")) == read_lines(Path("corpus/test.en"))
    assert json.loads(Path("run/run.json").read_text())["plugin"] == "test_plugins.py"


def test_what_add_system_refuses():
    @dataclass
    class Listed:
        sizes: tuple = ()

    for options, message in (
        ({"settings": [dict]}, "must be a dataclass"),
        ({"settings": [Listed]}, "bool, int, float or str"),
        ({"reads": ["cells"]}, "reads must list"),
        ({"base": "lstm"}, "no model lstm"),
        ({"recipes": {"a": {"extends": "b"}}}, "extends b"),
    ):
        with pytest.raises(UserError, match=message):
            add_system("mine", Copier, **options)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("pass", ["adds no model"]),
        ("\n\n1 / 0", ["line 3", "ZeroDivisionError"]),
        ("def", ["SyntaxError", "line 1"]),
        ("import mmt_models as m; m.add_reader('dccn', m.Reader, ['grid'])", ["built in"]),
        ("import mmt_models as m; m.add_reader('mine', m.Reader, 'grid')", ["reads must list"]),
        ("import mmt_models as m; m.add_reader('mine', int, ['grid'])", ["subclass"]),
    ],
)
def test_a_faulty_plugin(command, tmp_path, code, words):
    (tmp_path / "faulty.py").write_text(code)
    assert command("mine", options=["--plugin", tmp_path / "faulty.py"]).is_refusal(
        "faulty.py", *words
    )
