"""A user's own reader. Gated fusion, in examples/, is the one that is tested."""

import pytest

from mmt_models.models.base import SYSTEMS
from tests.programs import ROOT
from tests.translation.conftest import metrics

PLUGIN = "--plugin", ROOT / "examples/gated_fusion.py"


@pytest.fixture(autouse=True)
def forget_plugins():
    yield
    SYSTEMS.pop("gated-fusion", None)
    SYSTEMS.pop("mine", None)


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


def test_a_decoder_reader_of_two_kinds_with_tied_weights_and_a_counter(mmt, command, run, tmp_path):
    (tmp_path / "my reader.py").write_text("""
import torch, mmt_models
class Mine(mmt_models.Reader):
    def __init__(self, feature_width, width, settings):
        super().__init__(feature_width, width, settings)
        self.project = self.again = torch.nn.Linear(feature_width, width)
        self.register_buffer("calls", torch.tensor(0))
    def forward(self, states, seen, mask):
        return states + self.project(seen).sum(1, keepdim=True)
mmt_models.add_reader("mine", Mine, ["grid", "regions"])
""")
    plugin = "--plugin", tmp_path / "my reader.py"
    assert (
        command("mine", "grid", "regions", options=plugin, average=2, validate_every=2).status == 0
    )
    assert mmt("translate", run, *plugin, stdin=b"a man\n").out.strip()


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
