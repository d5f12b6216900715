"""The same few lines put adapters on T5, GPT-2, Whisper and PyTorch's own decoder."""

import copy
from functools import partial

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torch.nn.functional import cross_entropy

import capsroute
from examples import t5_adapter
from tests.routing.cases import GRADIENT_TOLERANCE, error, is_near
from tests.routing.test_adapters import trained

pytestmark = pytest.mark.trains

TOKENS = {"vocab_size": 40, "bos_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
SMALL_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 2, **TOKENS}
WORDS = torch.tensor([11, 13, 17, 19])  # Which of them comes is told by the picture alone.


def pretrained(kind, name):
    try:
        return kind.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


class T5:
    def __init__(self, is_real):
        kind, config = (
            hf.T5ForConditionalGeneration,
            hf.T5Config(**SMALL_T5, decoder_start_token_id=0),
        )
        self.model = pretrained(kind, "google-t5/t5-small") if is_real else kind(config)
        self.layers, self.width = self.model.decoder.block, self.model.config.d_model
        self.given = {"input_ids": torch.arange(2, 7).expand(4, -1)}

    def logits(self, tokens):
        return self.model(**self.given, decoder_input_ids=tokens, use_cache=False).logits

    def search(self):
        """The tokens and scores of a search with three beams."""
        options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_scores": True}
        found = hf.GenerationMixin.generate(self.model, **self.given, num_beams=3, **options)
        return found.sequences, found.sequences_scores


class GPT2(T5):
    def __init__(self, is_real):
        kind, config = hf.GPT2LMHeadModel, hf.GPT2Config(n_embd=32, n_layer=2, n_head=2, **TOKENS)
        config.initializer_range = 0.2  # A frozen output layer must be able to be sure of a word.
        self.model = pretrained(kind, "distilbert/distilgpt2") if is_real else kind(config)
        self.layers, self.width = self.model.transformer.h, self.model.config.n_embd
        self.given = {"input_ids": torch.full((4, 1), 2), "attention_mask": torch.ones(4, 1).long()}

    def logits(self, tokens):
        return self.model(tokens, use_cache=False).logits


class Whisper(T5):
    def __init__(self, is_real):
        sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
        sizes = {f"{side}coder_{name}": n for side in ("en", "de") for name, n in sizes.items()}
        config = hf.WhisperConfig(
            **sizes, **TOKENS, d_model=32, max_source_positions=8, decoder_start_token_id=0,
            begin_suppress_tokens=None, init_std=0.2,
        )  # fmt: skip
        kind = hf.WhisperForConditionalGeneration
        self.model = pretrained(kind, "openai/whisper-tiny") if is_real else kind(config)
        self.layers, self.width = self.model.model.decoder.layers, self.model.config.d_model
        sound = torch.randn(1, 80, 2 * self.model.config.max_source_positions)
        with torch.no_grad():
            self.heard = self.model.eval().get_encoder()(sound).last_hidden_state[:, :8]

    @property
    def given(self):
        """Anew each time, as `generate` repeats it in place."""
        return {"encoder_outputs": hf.modeling_outputs.BaseModelOutput(self.heard.repeat(4, 1, 1))}


class Decoder:
    def __init__(self, is_real):
        decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(32, 2, 48, batch_first=True), 2)
        self.model = nn.ModuleList([nn.Embedding(40, 32), decoder, nn.Linear(32, 40)])
        self.layers, self.width, self.memory = decoder.layers, 32, torch.randn(1, 5, 32)

    def logits(self, tokens):
        embed, decoder, head = self.model
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        return head(decoder(embed(tokens), self.memory.expand(len(tokens), -1, -1), causal))

    @torch.no_grad()
    def search(self):
        """One step, from three different beams for each sample."""
        scores, tokens = self.logits(torch.arange(3).repeat(4)[:, None]).view(4, -1).max(1)
        return tokens, scores


REAL = [
    pytest.param((x, True), marks=pytest.mark.slow, id=f"real-{x.__name__}")
    for x in (T5, GPT2, Whisper)
]
SMALL = [pytest.param((x, False), id=x.__name__) for x in (T5, GPT2, Whisper, Decoder)]


@pytest.fixture(params=SMALL + REAL)
def host(request):
    kind, is_real = request.param
    host = kind(is_real)
    host.model.eval().requires_grad_(False)
    return host


def add(host):
    return capsroute.add_adapters(host.layers, host.width, 12)


def pictures():
    """One for each of the four words."""
    return torch.randn(4, 7, 12) + 2 * (torch.arange(12) % 4 == torch.arange(4)[:, None, None])


def loss(host, adapters, shown):
    with adapters.reading(shown):
        return cross_entropy(host.logits(torch.full((4, 2), 2))[:, -1], WORDS)


def test_fresh_adapters_change_nothing(host):
    tokens = torch.randint(2, 40, (4, 3))
    names, wanted = list(host.model.state_dict()), [host.logits(tokens), *host.search()]
    with add(host).reading(pictures()):
        found = [host.logits(tokens), *host.search()]
    assert all(map(torch.equal, found, wanted)) and list(host.model.state_dict()) == names


def test_the_picture_is_learnt_saved_and_loaded(host, tmp_path):
    other, adapters = copy.deepcopy(host), add(host)
    optimizer = torch.optim.Adam(adapters.parameters(), lr=2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        loss(host, adapters, pictures()).backward()
        optimizer.step()
    shown = pictures()
    right, wrong = loss(host, adapters, shown), loss(host, adapters, shown.roll(1, 0))
    assert right < torch.tensor(4.0).log() < wrong  # The text alone can reach log 4 at best.

    torch.save(adapters.state_dict(), tmp_path / "adapters.pt")
    (loaded := add(other)).load_state_dict(torch.load(tmp_path / "adapters.pt"))
    assert torch.equal(loss(other, loaded, shown), right)


def slightly_trained(host):
    adapters = add(host)
    for routing in adapters:
        nn.init.normal_(routing.gate_weight, std=0.3 * host.width**-0.5)
    return adapters


def test_all_beams_of_a_sentence_see_its_picture(host):
    adapters, shown, found = slightly_trained(host), pictures(), []
    for capsules in (shown, shown.repeat_interleave(3, dim=0), shown.flip(0)):
        with adapters.reading(capsules):
            found.append(host.search())
    (tokens, scores), (same_tokens, same_scores), (_, other_scores) = found
    assert torch.equal(tokens, same_tokens) and is_near(scores, same_scores)
    assert not is_near(scores, other_scores)


@pytest.mark.parametrize("how", ["its own", "NO_REENTRANT", "REENTRANT"])
def test_checkpointing_when_two_passes_share_a_backward(host, how):
    adapters, right = slightly_trained(host), pictures()
    host.model.train().requires_grad_()

    def gradient():
        torch.manual_seed(1)
        adapters.zero_grad()
        (loss(host, adapters, right) - loss(host, adapters, right.flip(0)) / 2).backward()
        return torch.cat([p.grad.flatten() for p in adapters.parameters()])

    wanted = gradient()
    if how == "its own" and isinstance(host, Decoder):
        pytest.skip("nn.TransformerDecoder has no checkpointing of its own")
    if how == "its own":
        host.model.gradient_checkpointing_enable()
    else:  # These recompute a layer's hooks too.
        kind = checkpoint_wrapper.CheckpointImpl[how]
        wrap = partial(checkpoint_wrapper.checkpoint_wrapper, checkpoint_impl=kind)
        for i, layer in enumerate(host.layers):
            host.layers[i] = wrap(layer)
    assert error(gradient(), wanted) < GRADIENT_TOLERANCE


class T5WithRouting(hf.T5ForConditionalGeneration):
    """As docs/capsroute/integration.md has it, for a model that saves the routing itself."""

    def __init__(self, config):
        super().__init__(config)
        self.routing = nn.ModuleList(
            capsroute.ContextRouting(32, 12, readout_dim=ones) for ones in (None, 4)
        )
        self.post_init()

    def _init_weights(self, module):
        super()._init_weights(module)
        if isinstance(module, capsroute.ContextRouting):
            module.reset_parameters()


@pytest.fixture
def with_routing(tmp_path):
    T5(is_real=False).model.save_pretrained(tmp_path)
    return T5WithRouting.from_pretrained(tmp_path)


def test_missing_weights_are_fresh(with_routing):
    context = torch.randn(4, 3, 32)
    assert all(is_near(each(context, pictures()), context) for each in with_routing.routing)
    spread = with_routing.routing[0].vote_weight.std().item()
    assert spread == pytest.approx((2 / 44) ** 0.5, rel=0.15)


def test_loaded_weights_are_untouched_even_beside_missing_ones(with_routing, tmp_path):
    trained(with_routing.routing)
    kept = {
        name: x.clone() for name, x in with_routing.state_dict().items() if "gate_bias" not in name
    }
    with_routing.save_pretrained(tmp_path / "trained", state_dict=dict(kept))
    loaded = T5WithRouting.from_pretrained(tmp_path / "trained").state_dict()
    assert torch.equal(loaded["routing.0.gate_bias"], torch.ones(32))
    assert all(torch.equal(loaded[name], x) for name, x in kept.items())


@pytest.mark.long
def test_t5_small_learns_the_colour_from_the_picture(require, tmp_path, capsys):
    require("cpu")
    pretrained(hf.AutoTokenizer, "google-t5/t5-small")
    t5_adapter.main([str(tmp_path)])
    assert capsys.readouterr().out.endswith("8 of 8 right; routed by cpu\n")
