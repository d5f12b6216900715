"""`mmt reproduce` on a user's own table."""

import json
from pathlib import Path

import pytest

from mmt_experiments.published import summary_table
from mmt_experiments.table import TABLES, read_table
from mmt_models.engine.systems import SYSTEMS
from mmt_models.tools.analysis.report import render
from tests.translation.conftest import TINY, put

TABLE = """
title = "Mine"
recipe = "tiny.toml"
seeds = 2
splits = ["val", "test"]

[[rows]]
model = "transformer"

[[rows]]
name = "R&D_50%"
model = "transformer"
parent = "transformer"

[[rows]]
model = "doubly-attention"
parent = "transformer"
baseline = "R&D_50%"
settings = { reader_heads = 2 }
"""
COMMAND = "reproduce --table mine/table.toml --corpus corpus --out out --features grid --device cpu"


@pytest.fixture
def reproduce(project):
    put(
        "mine/tiny.toml", ['extends = "demo"', *(f"{key} = {value}" for key, value in TINY.items())]
    )

    def run(text, *options):
        put("mine/table.toml", [text])
        return project(COMMAND, *options)

    return run


@pytest.mark.trains
def test_a_users_table_is_trained_scored_and_printed(reproduce):
    outcome = reproduce(TABLE, "--format=latex")
    assert outcome.status == 0 and "Departures" not in outcome.err
    header, _, *rows = outcome.out.splitlines()[2:7]
    assert [x.strip(" \\") for x in header.split("&")] == [
        "system",
        "val BLEU",
        "test BLEU",
        "baseline",
    ]
    assert rows[1].startswith(r" R\&D\_50\% ") and r"R\&D\_50\%" in rows[2]
    assert all(row.count(r"$\pm$") == 2 for row in rows) and "published" not in outcome.out
    assert "% With grid features: doubly-attention." in outcome.out
    runs = {p.parts[1:3]: json.loads(p.read_text()) for p in Path("out").glob("*/*/run.json")}
    ours = runs["doubly-attention", "seed-2"]
    assert len(runs) == 6 and list(ours["features"]) == ["grid"]
    assert (ours["settings"]["seed"], ours["settings"]["reader_heads"]) == (2, 2)
    starts = [runs["R&D_50%", f"seed-{seed}"]["started_from"] for seed in (1, 2)]
    assert starts[0] != starts[1] == ours["started_from"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("seeds", "sedes", ["table.toml", "sedes"]),
        ("seeds = 2", "seeds = 0", ["seeds", ">= 1"]),
        ("seeds = 2", "seeds 2", ["not TOML", "line 4"]),
        ("seeds = 2", 'extends = "lin-9"', ["lin-9", "lin-1"]),
        ("seeds = 2", 'kind = "colours"', ["colour experiment"]),
        ('"val", "test"', '"tset"', ["tset"]),
        ('"val", "test"', '"val", "val"', ["split twice"]),
        ('"doubly-attention"', '"doubly"', ["table.toml", "no model doubly"]),
        ('"doubly-attention"', '"fusion-conv"', ["shares no weights"]),
        ('"doubly-attention"', '"dccn"', ["reader_heads", "no effect"]),
        ('name = "R&D_50%"', 'name = "../out"', ["../out", "folder"]),
        ('name = "R&D_50%"', 'name = "Transformer"', ["Two rows"]),
        ('name = "R&D_50%"', 'name = "other"', ["baseline R&D_50%"]),
        ('parent = "transformer"', 'parent = "doubly-attention"', ["earlier row"]),
        ("reader_heads", "reader_head", ["Did you mean reader_heads"]),
        ("reader_heads", "seed", ["sets a seed"]),
        ("settings = { reader_heads = 2 }", 'features = ["pooled"]', ["cannot read pooled"]),
        ("settings = { reader_heads = 2 }", 'features = ["grid", "regions"]', ["--features"]),
        ("settings = { reader_heads = 2 }", "bleu = [1, 2, 3]", ["more published scores"]),
    ],
)
def test_a_mistake_is_refused_before_anything_is_trained(reproduce, old, new, words):
    assert reproduce(TABLE.replace(old, new)).is_refusal(*words)
    assert not Path("out").exists()


def test_a_summary_worked_by_hand():
    def entry(name, bleu, meteor, **p_values):
        scores = {"bleu": sum(bleu) / 3, "meteor": sum(meteor) / 3, "p_values": p_values}
        runs = {"runs": 3, "bleu_by_run": bleu, "meteor_by_run": meteor}
        return {"split": "test", "hyp": name, **scores, **runs}

    figures = [
        entry("a", [29, 30, 31], [50, 50, 50]),
        entry("b", [30, 32, 34], [47, 48, 49], a=0.004),
        entry("**c**", [31, 31, 31], [49, 50, 51], a=0.001, b=0.03),
    ]
    table = summary_table(figures, {"a": "a", "b": "a", "**c**": "b"}, "Title")
    lines = render([table], "markdown").splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:5]] == [
        ["a", "30.00 ± 1.00", "**50.00 ± 0.00**", ""],
        ["b", r"**32.00 ± 2.00 \*\***", "48.00 ± 1.00", "a"],
        [r"\*\*c\*\*", r"31.00 ± 0.00 \*", "**50.00 ± 1.00**", "b"],
    ]
    latex = render([table], "latex")
    assert r"\textbf{32.00 $\pm$ 2.00 **}" in latex and latex.count(r"\textbf") == 3
    assert "textbf" not in render([table._replace(rows=[["\x02a\x03"] * 4])], "latex")


def test_the_papers_tables_hold_every_system():
    assert {row.model for name in TABLES for row in read_table(name).rows} == set(SYSTEMS)


def test_the_table_in_the_manual(reproduce):
    manual = (Path(__file__).parents[2] / "docs/mmt/analysis.md").read_text(encoding="utf-8")
    text = manual.partition("```toml\n")[2].partition("```")[0]
    outcome = reproduce(text, "--dry-run", "--recipe=mine/tiny.toml")
    assert outcome.status == 0 and "12 runs" in outcome.out
