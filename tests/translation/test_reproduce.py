"""`mmt reproduce`."""

import json
import shutil

import pytest

from mmt_experiments.table import TABLES, read_table
from mmt_models import prepare
from mmt_models.engine.trainer import Trainer
from tests.translation.conftest import SMALL, SMALL_RECURRENT, unless_given

pytestmark = pytest.mark.trains


@pytest.fixture
def reproduce(mmt, data, tmp_path):
    def run(table, *options, steps=2, **settings):
        is_latent = table.startswith("toyama")
        kinds, sizes = (["crops"], SMALL_RECURRENT) if is_latent else (["grid", "regions"], SMALL)
        kinds += (
            ["pooled"]
            if table in ("lin-1", "lin-3", "lin-1-quick") and "--dry-run" not in options
            else []
        )
        sizes = sizes | {"max_steps": steps, "beam": 2} | settings
        sets = [f"--set={key}={value}" for key, value in sizes.items()]
        stores = [f"--features={data / kind}" for kind in kinds]
        flags = unless_given(options, corpus=data / "corpus", out=tmp_path / "out")
        return mmt("reproduce", "--table", table, *stores, *sets, *flags)

    return run


def test_it_first_says_the_cost_and_the_departures(reproduce, tmp_path):
    out = reproduce("lin-1", "--dry-run", steps=1_000, batch_size=64).out
    for part in (
        "30 runs of the recipe paper",
        "30,000 more updates",
        "With the recipe quick: nmt, nmt+1, fusion-conv, stochastic-attention.",
        "Left out for lack of pooled features: trg-mul, latent-mmt, imagination.",
        "layers 1 (not 4)",
        "400 training pairs",
        "16 x 192",
    ):
        assert part in out
    assert not (tmp_path / "out").exists()
    assert reproduce("lin-9").is_refusal("lin-1, lin-2")
    assert reproduce("lin-sweep", "--set=iterations=2").is_refusal("varies iterations")
    assert reproduce("toyama-1", "--recipe=tiny").is_refusal("no recipe tiny")


@pytest.mark.long
def test_the_chain_of_stages_resumes_and_stands_beside_the_published(
    reproduce, data, tmp_path, monkeypatch
):
    text = shutil.copytree(data / "text", tmp_path / "text")
    for path in text.glob("test.*"):
        path.rename(path.with_stem("test_2016_flickr"))
    prepare(text, "en", "de", corpus := tmp_path / "corpus")
    options, train, trained = ("--recipe=demo", "--corpus", corpus), Trainer.train, []

    def stop_at_the_fifth(self, *arguments):
        trained.append(self.run.record.model)
        if len(trained) == 5:
            raise KeyboardInterrupt
        train(self, *arguments)

    monkeypatch.setattr(Trainer, "train", stop_at_the_fifth)
    assert reproduce("toyama-1", *options).status == 130
    outcome = reproduce("toyama-1", *options, "--json")
    assert "at most 10 more updates" in outcome.err
    rows = {(row["split"], row["hyp"]): row for row in json.loads(outcome.out)}
    assert (
        rows["test_2016_flickr", "g"]["published_bleu"] == 36.5
        and rows["val", "g"]["published_bleu"] == 34.5
    )
    assert rows["val", "nmt+2"]["published_bleu"] is None and list(
        rows["val", "g"]["p_values"]
    ) == ["nmt", "nmt+2"]
    assert [rows[x, "huang"]["published_meteor"] for x in ("val", "test_2016_flickr")] == [
        None,
        54.1,
    ]
    starts = {
        path.parts[-3]: json.loads(path.read_text())["started_from"]
        for path in tmp_path.glob("out/*/*/run.json")
    }
    assert (
        starts["nmt"] is None
        and starts["vnmt"] == starts["nmt+1"] != starts["g"] == starts["g+o-txt"]
    )
    assert reproduce("toyama-1", *options, steps=3).is_refusal("max_steps (2, not 3)")


@pytest.mark.slow
@pytest.mark.parametrize("table", sorted(x for x in TABLES if read_table(x).kind == "published"))
def test_every_table_end_to_end(reproduce, tmp_path, table):
    seeds = 2 if table == "lin-1" else 1
    outcome = reproduce(table, "--recipe=demo", f"--seeds={seeds}", "--format=markdown", steps=20)
    assert outcome.status == 0 and "Departures from the paper" in outcome.err
    assert all(f"| {entry.label} " in outcome.out for entry in read_table(table).rows)
    assert len(list(tmp_path.glob("out/*/seed-*/translations"))) == seeds * len(
        read_table(table).rows
    )
