"""A frozen translator of Hugging Face with adapters: tiny random ones, and t5-small."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import capsroute
from mmt_models import load, routing_weights, write_features
from tests.translation.conftest import NAMES, PAIRS, edit_json, put
from tests.translation.translators import CODES, SENTENCES, original, save_translator, without_boxes

pytestmark = pytest.mark.trains


@pytest.fixture
def adapt(project):
    """Trains on a raw corpus, from a tiny random translator in the folder of its name."""
    assert project("prepare --data text --source en --target de --raw --out raw").status == 0

    def train(kind, out="run", *options, model="pretrained", corpus="raw", **settings):
        if kind in CODES and not Path(kind).exists():
            save_translator(kind, Path(kind))
        small = {"translator": kind, "max_steps": 1, "learning_rate": 0, "warmup_steps": 0}
        values = small | {"adapter_size": 8} | CODES.get(kind, {}) | settings
        sets = [f"--set={key}={value}" for key, value in values.items() if value is not None]
        stores = ["--features=grid"] if model == "pretrained" and not options else options
        command = f"train --recipe quick --device cpu --corpus {corpus} --model {model} --out"
        return project(command, out, *stores, *sets)

    return train


@pytest.mark.parametrize("kind", CODES)
@pytest.mark.first_case
def test_before_training_it_translates_and_scores_as_the_original(adapt, kind):
    assert adapt(kind, max_output_length=12).status == 0
    for beam in (1, 4):
        output = load("run", beam=beam).translate(SENTENCES, [*NAMES, None])
        assert without_boxes(output) == original(kind, SENTENCES, beam, 12, **CODES[kind])
        assert len(set(output)) > 1

    tokenizer = transformers.AutoTokenizer.from_pretrained(kind, **CODES[kind])
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(kind)
    scores = load("run").score(list(PAIRS), list(PAIRS.values()), NAMES)
    for (source, target), score in zip(PAIRS.items(), scores, strict=True):
        inputs = tokenizer(source, text_target=target, return_tensors="pt")
        log_p = network(**inputs).logits.log_softmax(-1)[0].gather(1, inputs.labels.T)
        chosen = log_p[1:] if kind == "nllb" else log_p  # The language token is given.
        assert score.log_probability == pytest.approx(chosen.sum().item(), rel=1e-4)


@pytest.mark.parametrize("reader", ["routing", "attention", "agreement", "mean"])
@pytest.mark.first_case
def test_an_adapter_learns_what_only_the_picture_says(project, adapt, reader):
    targets = ["H", "K", "M", "D"]
    project.prepare("tokenised", en=["A dog."] * 4, de=targets)
    project("prepare --data text --source en --target de --raw --out words")
    write_features("eye", "grid", NAMES, np.eye(4)[:, None].repeat(3, axis=1))
    settings = {"max_steps": 50, "learning_rate": 0.02, "grid_reader": reader, "adapter_size": 32}
    assert adapt("nllb", "run", "--features=eye", corpus="words", **settings).status == 0
    for translator in (load("run"), load("run", guidance=1.1), load(["run", "run"], beam=2)):
        assert translator.translate(["A dog."] * 4, NAMES) == targets
    if reader == "routing":
        (traced,) = routing_weights(load("run"), ["A dog."], NAMES[:1])
        assert traced.words == ["H"] and traced.weights["grid"].shape == (3, 1, 2, 3)


def test_a_run_holds_only_the_adapters_and_notices_another_translator(project, adapt, tmp_path):
    assert adapt("marian", learning_rate=0.01).status == 0
    for name in ("model", "checkpoint"):
        assert not any("frozen" in key for key in load_file(f"run/{name}.safetensors"))
    assert adapt("marian", learning_rate=0.01, max_steps=2).status == 0
    before = project("test run").out
    assert "tok:13a" in before and "case:mixed" in before

    Path.cwd().rename(tmp_path / "moved")
    assert project("test run").out == before
    weights = load_file("marian/model.safetensors")
    save_file({k: 2 * v for k, v in weights.items()}, "marian/model.safetensors", {"format": "pt"})
    assert project("test run").is_refusal("marian", "changed")


def test_mistakes(project, adapt):
    assert adapt("nllb", corpus="corpus").is_refusal("--raw")
    assert adapt("nllb", tgt_lang=None).is_refusal("tgt_lang=CODE", "deu_Latn")
    assert adapt("nllb", tgt_lang="deu_Cyrl").is_refusal("deu_Cyrl", "deu_Latn")
    assert adapt("marian", tgt_lang="de").is_refusal("no language codes")
    assert adapt("marian", reading_layers=3).is_refusal("at most 2")
    assert adapt("./absent").is_refusal("could not load", "absent")
    transformers.GPT2Config().save_pretrained("gpt")
    assert adapt("gpt").is_refusal("not an encoder-decoder")
    assert not Path("run").exists()
    assert adapt("marian", model="pretrained-text").status == 0
    assert project("translate run", stdin=b"dog " * 60).is_refusal("Line 1", "limit is 199")
    shutil.copytree("marian", "partial")
    weights = load_file("partial/model.safetensors")
    del weights["model.encoder.layers.0.fc1.weight"]
    save_file(weights, "partial/model.safetensors", {"format": "pt"})
    assert adapt("partial", "other").is_refusal("lacks its weight", "fc1")


@pytest.mark.parametrize("file", ["config", "tokenizer_config"])
def test_remote_code_never_runs(adapt, file):
    adapt("marian", "first")
    put("marian/own.py", ["open('ran', 'w')"])
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}}
    edit_json(f"marian/{file}.json", **own, model_type="own", tokenizer_class="Own")
    outcome = adapt("marian")
    assert file != "config" or outcome.is_refusal("code of its own")
    assert not Path("ran").exists()


@pytest.mark.long
def test_t5_small_is_the_original_and_reads_a_photograph(project, adapt, require):
    require("cpu")
    name = "google-t5/t5-small"
    try:
        transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    tiny_encoder("dinov2")
    Path("photos").mkdir()
    for picture in NAMES:
        Image.effect_noise((20, 20), 50).save(f"photos/{picture}")
    assert project("features --images photos --kind grid --backbone ./net --out dino").status == 0
    assert adapt(name, "run", "--features=dino", beam=3).status == 0
    assert len(json.loads(Path("run/source.subwords").read_text())["origin"]["revision"]) == 40

    before, sentences = capsroute.calls_by_plan(), SENTENCES[-2:]
    outcome = project("translate run --image photos/0.jpg", stdin="\n".join(sentences).encode())
    wanted = original(name, sentences, 3, 40, "translate English to German: ")
    assert outcome.out.splitlines() == wanted and wanted[0] == "Der Hund sieht eine Katze."
    assert {plan.partition(".")[0] for plan in capsroute.calls_by_plan() - before} == {"cpu"}

    project.prepare("dutch tokens", "nl")
    project("prepare --data text --source en --target nl --raw --out dutch")
    assert adapt(name, "other", corpus="dutch").is_refusal("translation_en_to_nl", "prefix")


def tiny_encoder(kind):
    """Saved as `net`. It sees 32 x 32 pixels, as 4 x 4 patches."""
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 32, "patch_size": 8, "intermediate_size": 8}
    square, t = {"height": 32, "width": 32}, transformers
    if kind in ("clip", "siglip"):
        text = sizes | {"intermediate_size": 8, "vocab_size": 8}
        config = t.AutoConfig.for_model(kind, vision_config=vision, text_config=text)
    else:
        config = t.AutoConfig.for_model(kind, **vision)
    network = (t.AutoModelForImageClassification if kind == "vit" else t.AutoModel).from_config(
        config
    )
    processor = t.ViTImageProcessor(size=square)
    if kind.startswith(("clip", "dinov2")):
        processor = t.BitImageProcessor(size={"shortest_edge": 40}, crop_size=square)
    network.save_pretrained("net")
    processor.save_pretrained("net")
    return network.eval(), processor


@pytest.mark.parametrize("kind", ["dinov2", "dinov2_with_registers", "siglip", "clip", "vit"])
def test_a_vision_encoder_gives_its_patches_and_its_pooled_vector(project, kind):
    network, processor = tiny_encoder(kind)
    Path("photos").mkdir()
    (photo := Image.effect_noise((90, 60), 80).convert("RGB")).save("photos/a.png")

    def extracted(feature, *options):
        out = f"net {feature} {len(options)}"
        command = f"features --images photos --backbone net --kind {feature} --out"
        assert project(command, out, *options).status == 0
        return np.load(f"{out}/00000.values.npy")[0]

    encoder = getattr(network, "vit" if kind == "vit" else "vision_model", network)
    with torch.no_grad():
        found = encoder(**processor(photo, size={"height": 32, "width": 32}, return_tensors="pt"))
        tokens = found.last_hidden_state[0]
        patches = encoder.post_layernorm(tokens[1:]) if kind == "clip" else tokens[-16:]
    pooled = tokens[:1] if kind == "vit" else found.pooler_output
    np.testing.assert_allclose(extracted("grid"), patches, atol=3e-3)
    np.testing.assert_allclose(extracted("pooled"), pooled, atol=3e-3)
    assert extracted("grid", "--size=48").shape == (36, 8)
    origin = json.loads(Path("net grid 0/store.json").read_text())["spec"]["origin"]
    assert (origin["crop_pct"], origin["crop_mode"]) == (1.0, "squash")
    tiny_encoder(kind)  # Other weights under the same name
    command = "features --images photos --backbone net --kind grid --out"
    assert project(command, "net grid 0").is_refusal("net grid 0")


def test_a_backbone_that_is_no_vision_encoder(project, adapt):
    adapt("marian")
    Path("photos").mkdir()
    Image.new("RGB", (8, 8)).save("photos/a.png")
    command = "features --images photos --kind grid --out store --backbone"
    assert project(command, "marian").is_refusal("not a vision transformer")
    assert project(command, "./absent").is_refusal("could not load")
