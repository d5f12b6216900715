"""The runs, flags, settings and JSON keys of release 0.2.0 are all still good."""

import json
import shutil
from pathlib import Path

import pytest

from tests.programs import ROOT
from tests.translation import interface
from tests.translation.test_fixtures import recorded, scores

FOLDER = ROOT / "tests/fixtures/format-2-systems"
RUNS = {
    line.split()[2]: line.split() for line in (FOLDER / "commands.txt").read_text().splitlines()
}
RELEASED = json.loads((ROOT / "tests/fixtures/interface-0.2.0.json").read_text())
REMOVED = "limit_change", "picture_delay"  # CHANGELOG.md has their upgrade step.


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER, tmp_path / "saved"))
    return Path()


@pytest.mark.parametrize("name", RUNS)
def test_a_run_scores_and_ends_as_it_did(mmt, saved, name):
    assert scores(mmt, saved, name) == recorded(saved / f"{name}.scores")
    assert mmt(*RUNS[name]).status == 0
    assert scores(mmt, saved, name) == recorded(saved / f"{name}.finished.scores")


def test_each_command_has_its_flags_and_their_choices():
    flags = interface.flags()
    for command, released in RELEASED["flags"].items():
        assert released.items() <= flags[command].items()


def test_each_recipe_gives_each_system_its_values():
    settings = interface.settings()
    for name, released in RELEASED["settings"].items():
        kept = {entry for entry in released.split() if not entry.startswith(REMOVED)}
        assert kept <= set(settings[name].split()), name


@pytest.mark.parametrize("line", RELEASED["json"], ids=lambda line: " ".join(line.split()[:3]))
def test_the_json_has_its_keys(saved, line):
    assert set(RELEASED["json"][line]) <= set(interface.json_keys(line))
