"""What a pretrained translator can and cannot write: its letters, vocabularies and languages."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

from mmt_models import UserError, load, prepare, train
from mmt_models.engine.files import read_lines
from tests.programs import ROOT
from tests.translation.conftest import PAIRS, edit_json, put
from tests.translation.translators import CODES, SIZES, original, save_translator, without_boxes

pytestmark = pytest.mark.trains

SOURCE = list(PAIRS)
UNTRAINED = {"max_steps": 0, "warmup_steps": 0, "adapter_size": 8}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def adapt(kind, out="run", pairs=PAIRS, languages=("en", "de"), start_from=None, **settings):
    if not Path(kind).exists():
        save_translator(kind, Path(kind))
    for language, lines in zip(languages, (pairs, pairs.values()), strict=True):
        for split in ("train", "val"):
            put(f"{out} text/{split}.{language}", lines)
    shutil.rmtree(f"{out} corpus", ignore_errors=True)
    prepare(f"{out} text", *languages, f"{out} corpus", raw=True)
    settings = UNTRAINED | {"translator": kind} | CODES.get(kind, {}) | settings
    train(f"{out} corpus", "pretrained-text", "quick", out, (), settings, start_from=start_from)
    return load(out)


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.first_case
def test_letters_that_it_lacks_are_learnt_on_both_sides(kind):
    torch.manual_seed(0)
    pairs = {"aß": "HÄnÖdœ"}
    pace = {"max_steps": 200, "learning_rate": 0.01, "mask_rate": 0, "adapter_size": 64}
    translator = adapt(kind, pairs=pairs, **pace)
    assert translator.translate(["aß"]) == ["HÄnÖdœ"]
    for letters in (translator.model.source_letters, translator.model.target_letters):
        before = translator.score(["aß"], ["HÄnÖdœ"])
        letters.offsets.data.zero_()  # They are then read as the unknown token.
        assert translator.score(["aß"], ["HÄnÖdœ"]) != before


def test_a_rare_letter_is_learnt_even_if_no_update_draws_it():
    pairs = PAIRS | {"A dog.": "Ein Hund Ä.", "The cat runs.": "Ö Katze."}
    pace = {"max_steps": 1, "batch_size": 1, "batch_unit": "sentences", "shuffle": False}
    lettered, plain = adapt("marian", "lettered", pairs, **pace), adapt("marian", **pace)
    for source, target in list(pairs.items())[-2:]:  # The right letter has most of p(unknown).
        (letter,), (unknown,) = (x.score([source], [target]) for x in (lettered, plain))
        assert -0.69 < letter.log_probability - unknown.log_probability < 0


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.first_case
def test_added_letters_change_no_other_probability(kind):
    plain = adapt(kind, max_output_length=12)
    lettered = adapt(kind, "lettered", PAIRS | {"A ßø dog.": "Ein Hund Ä."}, max_output_length=12)
    source = [*SOURCE[:3], "A ß cat."] if kind == "t5" else SOURCE
    assert lettered.score(source, SOURCE) == plain.score(source, SOURCE)
    assert without_boxes(lettered.translate(source)) == original(kind, source, 5, 12, **CODES[kind])
    (unknown,), (letter,) = (x.score(["A dog."], ["Ä"]) for x in (plain, lettered))
    assert letter.log_probability == pytest.approx(unknown.log_probability - 9.21, abs=0.01)


def test_the_unknown_token_is_shown_and_its_line_is_named(mmt):
    save_translator("marian", Path("marian"))
    network = transformers.MarianMTModel.from_pretrained("marian")
    network.final_logits_bias[0, 1] = 100
    network.save_pretrained("marian")
    adapt("marian", max_output_length=3)
    outcome = mmt("translate", "run", stdin=b"\nA dog.")
    assert outcome.out == "\n□□□\n" and "line 2 of the input holds the unknown token" in outcome.err


def test_a_script_that_it_lacks_is_refused():
    with pytest.raises(UserError, match=r"no tokens for most of the ru training text: .*ж"):
        adapt("t5", pairs={"A dog runs.": "Собака бежит."}, languages=("en", "ru"))
    adapt("t5")
    with pytest.raises(UserError, match=r"subwords of run lack.*Ä"):
        adapt("t5", "child", {"A dog.": "Ein Hund Ä."}, start_from="run")


def test_a_target_vocabulary_of_its_own():
    """It is the larger, and the id of the source's padding is a letter in it."""
    pairs, sizes = {"a dog": "Собака бежит", "a god": "Рыжая кошка"}, []
    for name, lines in (("s", pairs), ("t", pairs.values())):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=model, model_type="char", minloglevel=2
        )
        Path(f"{name}.spm").write_bytes(model.getvalue())
        pieces = ["</s>", "<unk>", *sorted(set("".join(lines).replace(" ", "▁"))), "<pad>"]
        Path(f"{name}.json").write_text(json.dumps({x: i for i, x in enumerate(pieces)}))
        sizes.append(len(pieces))
    tokenizer = transformers.MarianTokenizer(
        "s.spm", "t.spm", "s.json", target_vocab_file="t.json", separate_vocabs=True
    )
    ids = {"eos_token_id": 0, "pad_token_id": 0, "decoder_start_token_id": sizes[1] - 1}
    config = transformers.MarianConfig(
        vocab_size=sizes[0],
        decoder_vocab_size=sizes[1],
        share_encoder_decoder_embeddings=False,
        **ids | SIZES | {"init_std": 0.1},
    )
    torch.manual_seed(0)
    network = transformers.MarianMTModel(config).eval()
    batch = tokenizer(list(pairs), text_target=list(pairs.values()))
    batch["labels"][1].append(-100)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        network(**batch.convert_to_tensors("pt")).loss.backward()
        optimizer.step()
    for part in (tokenizer, network):
        part.save_pretrained("two")
    translator = adapt("two", pairs=pairs | {"a": "Собака ё"}, languages=("en", "ru"))
    assert translator.translate(list(pairs)) == list(pairs.values())
    target = translator.run.target_tokenizer
    assert target.side.letters == "ё" and target.decode(*target.encode(["ёж кот"])) == "ёж кот"


def test_a_marian_of_several_languages_needs_the_right_code():
    save_translator("marian", Path("marian"), codes=[">>deu<<", ">>fra<<"], target_lang="mul")
    for prefix in ("", ">>de<<", ">>fra<<"):
        with pytest.raises(UserError, match=r"code for de.* It has >>deu<<\.$"):
            adapt("marian", prefix=prefix)
    with pytest.raises(UserError, match=r"code for nl.* It has >>deu<<, >>fra<<\.$"):
        adapt("marian", "dutch", languages=("en", "nl"))
    source = adapt("marian", prefix=">>deu<<").run.source_tokenizer
    (plain, typed), code = source.encode(["A dog", "A [mask]>>fra<<"]), source.inner.encoder
    assert plain[0] == typed[0] == code[">>deu<<"] and code[">>fra<<"] not in typed


def test_a_translator_of_another_pair_is_refused():
    save_translator("marian", Path("marian"), source_lang="eng", target_lang="fr")
    for languages in (("en", "de"), ("de", "fr")):
        with pytest.raises(UserError, match="translates eng-fr, but the corpus is"):
            adapt("marian", languages[0], languages=languages)
    with pytest.raises(UserError, match="no codes such as >>fra<<"):
        adapt("marian", languages=("en", "fr"), prefix=">>fra<<")
    for languages in (("en", "fr_CA"), ("src", "tgt")):
        assert adapt("marian", languages[1], languages=languages).translate(["A dog."])[0]
    with pytest.raises(UserError, match=r"code for de, not dan_Latn.*: deu_Latn\.$"):
        adapt("nllb", "danish", tgt_lang="dan_Latn")
    save_translator("t5", Path("t5"))
    tasks = {"translation_en_to_fr": {"prefix": "in French: "}}
    edit_json("t5/config.json", task_specific_params=tasks)
    with pytest.raises(UserError, match="asks for en-fr, but the corpus is en-de"):
        adapt("t5", "french", prefix="in French:")


@pytest.mark.parametrize(("language", "title"), [("en", "Line"), ("de", "translation of line")])
def test_a_line_over_its_positions_is_known_before_training(project, language, title):
    save_translator("marian", Path("marian"))
    lines = ["A dog.", "A dog.", "dog " * 55, "A dog."]

    def train_with(split):
        project.prepare(f"unused {split}", **{f"{split}_{language}": lines})
        project(f"prepare --data text --source en --target de --raw --out {split}")
        options = "--model pretrained-text --recipe quick --set translator=marian --set max_steps=2"
        return project(f"train --corpus {split} --out run {options}")

    assert train_with("val").is_refusal(f"{title} 3 of", "val.en has 220", "limit is 199")
    assert not Path("run").exists()
    outcome = train_with("train")
    assert outcome.status == 0 and "Left out 1 training pairs" in outcome.err


def test_an_ensemble_names_what_differs():
    adapt("t5")
    adapt("marian", "other")
    adapt("t5", "prefixed", prefix="The")
    adapt("t5", "lettered", {"A dog.": "Ein Hund Ä."})
    sizes = {"layers": 1, "width": 8, "max_steps": 1}
    train("run corpus", "transformer", "demo", "own", settings=sizes)
    for run, cause in {
        "other": r"different translators: t5 at \w{8} and marian at",
        "prefixed": "differ in prefix",
        "lettered": "different letters",
        "own": "runs of pretrained-text and transformer",
    }.items():
        with pytest.raises(UserError, match=cause):
            load(["run", run])
    adapt(str(Path("t5").resolve()), "same")
    assert load(["run", "same"]).score(SOURCE, SOURCE)[0] == pytest.approx(
        load("run").score(SOURCE, SOURCE)[0]
    )


@pytest.mark.parametrize(("name", "model"), [("t5", "pretrained-text"), ("marian", "pretrained")])
def test_a_stored_run_scores_and_trains_on_as_its_own_version_did(mmt, name, model):
    shutil.copytree(ROOT / "tests/fixtures/pretrained", ".", dirs_exist_ok=True)

    def check(ending):
        lines = "--input=text/val.en", "--image-list=text/val.images", "--hyp=text/val.de"
        found = mmt("score", f"{name}-run", *lines).out.split()
        wanted = " ".join(read_lines(Path(f"{name}-run.{ending}"))).split()
        assert list(map(float, found)) == pytest.approx(list(map(float, wanted)), rel=1e-3)

    check("scores")
    stores = ["grid"] if model == "pretrained" else []
    settings = {"translator": name, "adapter_size": 4, "max_steps": 4, "validate_every": 2}
    settings |= {"warmup_steps": 0, "learning_rate": 0.1} | ({"gated_ones": 2} if stores else {})
    train("corpus", model, "quick", f"{name}-run", stores, settings, device="cpu")
    check("finished.scores")
