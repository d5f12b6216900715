"""The module as an adapter in a model of transformers, by way of examples/t5_adapter.py."""

import pytest
import torch
from transformers import AutoTokenizer, T5Config, T5ForConditionalGeneration

from examples import t5_adapter
from examples.t5_adapter import T5WithPictures
from tests.routing.cases import is_near

pytestmark = pytest.mark.trains

SOURCES, TARGETS = torch.arange(2, 17).view(3, 5), torch.arange(20, 32).view(3, 4)


@pytest.fixture
def plain(tmp_path):
    """A tiny T5 without routing, saved in `tmp_path`."""
    sizes = {"vocab_size": 40, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2}
    config = T5Config(**sizes, num_heads=2, decoder_start_token_id=0, picture_dim=12)
    model = T5ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    return model


def logits(model, pictures=None):
    if pictures is not None:
        model.set_pictures(pictures)
    return model(SOURCES, labels=TARGETS).logits


def trained(folder):
    model = T5WithPictures.from_pretrained(folder)
    with torch.no_grad():
        for parameter in model.routing.parameters():
            parameter += torch.randn_like(parameter) * 0.2
    return model


def test_missing_weights_are_fresh(plain, tmp_path):
    model = T5WithPictures.from_pretrained(tmp_path)
    assert is_near(logits(model, torch.randn(3, 7, 12)), logits(plain))
    assert model.routing[1].vote_weight.std().item() == pytest.approx((2 / 44) ** 0.5, rel=0.15)


def test_loaded_weights_are_untouched_even_beside_missing_ones(plain, tmp_path):
    model = trained(tmp_path)
    lost = "routing.0.gate_bias"
    kept = {name: x.clone() for name, x in model.state_dict().items() if name != lost}
    model.save_pretrained(tmp_path / "trained", state_dict=dict(kept))
    loaded = T5WithPictures.from_pretrained(tmp_path / "trained").state_dict()
    assert torch.equal(loaded.pop(lost), torch.ones(32))
    assert all(torch.equal(loaded[name], x) for name, x in kept.items())


@torch.no_grad()
def test_all_beams_of_a_sentence_see_its_picture(plain, tmp_path):
    model, pictures = trained(tmp_path), torch.randn(3, 7, 12)

    def scores(pictures):
        model.set_pictures(pictures)
        options = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
        return model.generate(SOURCES, num_beams=4, **options).sequences_scores

    assert is_near(scores(pictures), scores(pictures.repeat_interleave(4, dim=0)))
    assert not torch.allclose(scores(pictures), scores(pictures.flip(0)), atol=1e-3)


def test_t5_small_learns_the_colour_from_the_picture(require, tmp_path, capsys):
    require("cpu")
    try:
        AutoTokenizer.from_pretrained("google-t5/t5-small")
    except OSError:
        pytest.skip("google-t5/t5-small cannot be downloaded")
    t5_adapter.main([str(tmp_path)])
    assert capsys.readouterr().out.endswith("8 of 8 right; routed by cpu\n")
