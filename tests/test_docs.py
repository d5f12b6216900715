"""The docs are current, their programs run, and their links lead somewhere."""

import re

import pytest
import torch

from mmt_models.models.errors import EXTRAS
from scripts.reference import pages
from tests.programs import ROOT, python

TOOLKIT = set(" ".join(EXTRAS.values()).split()) - {"msgspec", "filelock"}  # PyTorch has filelock.
WITHOUT_EXTRAS = f"import sys\nsys.modules.update(dict.fromkeys({TOOLKIT}))\n"


def programs(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"))


def test_the_references_are_current():
    for path, text in pages().items():
        assert path.read_text(encoding="utf-8") == text, "Run `make docs`."


def test_the_site_builds_without_a_broken_link(tmp_path):
    python("-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path)
    assert "DynamicRouting" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_the_readmes_line_computes_its_loop():
    loop, line, context = programs("README.md")
    names = {"torch": torch, "u": torch.randn(2, 1152, 8, requires_grad=True)}
    exec(line, names)
    found, names["W"] = names["v"], names["layer"].vote_weight
    exec(loop, names)
    torch.testing.assert_close(found, names["v"])
    ours, theirs = (
        torch.autograd.grad(v.sum(), [names["u"], names["W"]]) for v in (found, names["v"])
    )
    torch.testing.assert_close(ours, theirs)
    exec(context, names)
    assert names["words"].shape == (8, 16, 256)


def test_ten_lines_train_the_models_without_the_toolkit():
    (program,) = programs("docs/mmt/modules.md")
    assert len([line for line in program.splitlines() if line]) == 10
    watched = program.replace(
        "    optimizer.step()",
        """    before = torch.nn.utils.parameters_to_vector(model.parameters())
    optimizer.step()
    change = torch.nn.utils.parameters_to_vector(model.parameters()) - before
    print(type(model).__name__, bool(change.isfinite().all() and change.any()))""",
    )
    layers = "print(*sorted({x.split('.')[1] for x in sys.modules if x.startswith('mmt_models.')}))"
    out = python("-c", WITHOUT_EXTRAS + watched + layers).stdout
    assert out.splitlines() == ["DCCN True", "VNMT True", "models"]


@pytest.mark.parametrize("command", ["", "train"])
def test_the_help_needs_no_extra_and_no_torch(command):
    program = f"{WITHOUT_EXTRAS}sys.modules.update(torch=None, msgspec=None, filelock=None)\n"
    out = python("-c", f"{program}import mmt_models.__main__", *command.split(), "--help").stdout
    assert out.startswith("usage: mmt")
