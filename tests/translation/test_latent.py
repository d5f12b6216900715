"""The recurrent and latent-variable systems."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import Normal
from torch.distributions import kl_divergence as pytorchs_kl
from torch.nn.functional import pad

from mmt_models import BidirectionalGRU, load, train
from mmt_models.engine.corpus import Corpus
from mmt_models.engine.files import read_lines
from mmt_models.engine.systems import SYSTEMS
from mmt_models.models.base import Features, FeatureSpec
from mmt_models.models.latent import Gaussian, kl_divergence
from mmt_models.models.search import BeamSearch, SearchSettings
from tests.translation.conftest import END, PAD, START, Vocabulary, batch_of, build_model, metrics

pytestmark = pytest.mark.trains

WITH_PICTURES = ["g", "g+o-avg", "g+o-rnn", "g+o-txt"]
SIZES = {"embedding_size": 6, "hidden_size": 5, "latent_size": 4}
NOISE = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def build(name, recipe="toyama", vocabularies=(20, 21), **overrides):
    features = {"crops": FeatureSpec("crops", 4, 7)} if SYSTEMS[name].reads else {}
    return build_model(name, recipe, vocabularies, features, **overrides)


def trained(name, **overrides):
    """With every weight large enough to matter, and with eps fixed."""
    model = build(name, **SIZES | overrides)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
    model.noise = lambda like: NOISE
    return model


def make_batch():
    """Three sentences: with three objects, without a picture, and with one object."""
    source = torch.tensor([[5, 6, 7, END], [8, END, PAD, PAD], [9, 10, END, PAD]])
    target = torch.tensor([[11, END, PAD], [12, 13, END], [14, 15, END]])
    mask = torch.tensor([[True] * 4, [True, True, False, False]])
    return batch_of(
        source, target, {"crops": Features(torch.tensor([0, 2]), torch.randn(2, 4, 7), mask, None)}
    )


def with_crops(batch, **changes):
    return replace(batch, features={"crops": batch.features["crops"]._replace(**changes)})


def translations(model, batch, beam=3):
    settings = SearchSettings(beam, "shrinking", length_penalty=0.0, max_output_length=6)
    return [best for (best,) in model.eval().generate(batch, BeamSearch(Vocabulary(21), settings))]


def assert_translate_alike(first, second, batch, other_batch=None):
    cases = (first, batch), (second, other_batch or batch)
    ours, theirs = ([best.tokens for best in translations(*case)] for case in cases)
    assert ours == theirs
    torch.testing.assert_close(*(model(data).terms["nll"] for model, data in cases))


def test_the_encoder_is_pytorchs_gru_without_the_hidden_bias():
    ours, theirs = BidirectionalGRU(3, 4), torch.nn.GRU(3, 4, batch_first=True, bidirectional=True)
    for cell, suffix in ((ours.fw, "l0"), (ours.bw, "l0_reverse")):
        weights = {
            "weight_ih": cell.W.weight,
            "weight_hh": cell.U.weight,
            "bias_ih": cell.W.bias,
            "bias_hh": torch.zeros(12),
        }
        theirs.load_state_dict({f"{k}_{suffix}": v for k, v in weights.items()}, strict=False)
    x = torch.randn(2, 5, 3)
    torch.testing.assert_close(ours(x, torch.ones(2, 5, dtype=torch.bool)), theirs(x)[0])


def test_the_decoder_follows_its_equations():
    model, batch = trained("vnmt").eval(), make_batch()
    d, h = model.decoder, model.encode(batch).states[0]
    g = model.W_g(model.prior.M(model.prior.A(h.mean(0)).tanh())).tanh()
    s, e, nll = d.W_0(h.mean(0)).tanh(), torch.zeros(6), 0
    for y in (11, END):
        (W_r, W_u, W_n), (U_r, U_u, U_n) = d.first.W(e).chunk(3), d.first.U(s).chunk(3)
        r, u = (W_r + U_r).sigmoid(), (W_u + U_u).sigmoid()
        t = u * s + (1 - u) * (W_n + r * U_n).tanh()
        c = ((d.W_a(t) + d.U_a(h)).tanh() @ d.v.weight[0]).softmax(0) @ h
        Q, R, V = d.Q(c).chunk(3), d.R(t).chunk(3), model.V(g).chunk(3)
        r, u = ((Q[k] + R[k] + V[k]).sigmoid() for k in (0, 1))
        s = u * t + (1 - u) * (Q[2] + r * R[2] + V[2]).tanh()
        nll -= model.W_o((d.O_s(s) + d.O_e(e) + d.O_c(c)).tanh()).log_softmax(0)[y]
        e = model.target_embeddings.weight[y]
    torch.testing.assert_close(model(batch).terms["nll"][0], nll)


@pytest.mark.parametrize("name", WITH_PICTURES)
def test_only_training_sees_the_picture_or_the_seed(name):
    model, batch = trained(name), make_batch()
    other = with_crops(batch, values=torch.randn(2, 4, 7))
    assert (model(batch).objective != model(other).objective).tolist() == [True, False, True]
    del model.noise
    for pictures in (other, replace(batch, features={})):
        assert_translate_alike(model, model, batch, pictures)


def test_a_vnmt_with_v_at_zero_is_its_nmt():
    nmt, vnmt = trained("nmt"), trained("vnmt")
    vnmt.inherit(nmt.state_dict())
    torch.nn.init.zeros_(vnmt.V.weight)
    assert_translate_alike(vnmt, nmt, make_batch())


@pytest.mark.parametrize("project_latent", [True, False])
@pytest.mark.parametrize("name", WITH_PICTURES)
def test_a_picture_model_starts_as_its_vnmt(name, project_latent):
    vnmt, model = (trained(n, project_latent=project_latent) for n in ("vnmt", name))
    model.inherit(vnmt.state_dict())
    assert_translate_alike(model, vnmt, make_batch())


@pytest.mark.parametrize(
    ("name", "drawn"),
    [
        ("vnmt", ("posterior_embeddings.", "prior.", "posterior.", "W_g.", "V.")),
        *((name, ("W_pi.", "posterior.A.")) for name in ("g", "g+o-avg", "g+o-txt")),
        ("g+o-rnn", ("W_pi.", "posterior.A.", "picture_encoder.")),
    ],
)
def test_a_new_stage_draws_only_what_it_should(name, drawn):
    before, model = trained(SYSTEMS[name].starts_from).state_dict(), trained(name)
    fresh = {key: x.clone() for key, x in model.state_dict().items()}
    model.inherit(before)
    for key, x in model.state_dict().items():
        if key.startswith(drawn):
            assert torch.equal(x, fresh[key]), key
        else:
            assert torch.equal(x[tuple(map(slice, before[key].shape))], before[key]), key
    if name in ("g", "g+o-avg", "g+o-rnn"):
        assert torch.equal(model.W_g.weight[20:], fresh["W_g.weight"][20:])
        assert not model.W_g.bias[20:].any() and not model.V.weight[:, 20:].any()


def test_the_kl_is_pytorchs():
    q, p = (Gaussian(*torch.randn(2, 50, 4, dtype=torch.float64)) for _ in range(2))
    normals = (Normal(x.mean, (x.log_variance / 2).exp()) for x in (q, p))
    torch.testing.assert_close(kl_divergence(q, p), pytorchs_kl(*normals))
    assert kl_divergence(q, p).min() >= 0 and not kl_divergence(p, p).any()
    unit = Gaussian(torch.zeros(1), torch.zeros(1))
    assert kl_divergence(unit, unit, epsilon=2).item() == -0.25


@pytest.mark.parametrize("name", ["nmt", "vnmt", *WITH_PICTURES])
def test_neither_padding_nor_other_sentences_matter(name):
    model, batch = trained(name), make_batch()
    wanted, crops = model(batch).terms, batch.features["crops"]
    mask = pad(crops.mask, (0, 2))
    values = pad(crops.values, (0, 0, 0, 2)).masked_fill(~mask[..., None], torch.nan)
    longer = batch_of(
        pad(batch.source, (0, 3), value=PAD),
        pad(batch.target, (0, 2), value=PAD),
        {"crops": crops._replace(values=values, mask=mask)},
    )
    with torch.no_grad():
        for table in (m for m in model.modules() if isinstance(m, torch.nn.Embedding)):
            table.weight[PAD] = 100
    torch.testing.assert_close(model(longer).terms, wanted)

    last = Features(torch.tensor([0]), crops.values[1:], crops.mask[1:], None)
    alone = batch_of(batch.source[2:, :3], batch.target[2:], {"crops": last})
    model.noise = lambda like: NOISE[2:]
    torch.testing.assert_close(model(alone).terms, {key: x[2:] for key, x in wanted.items()})
    assert_translate_alike(model, model, batch, longer)
    assert translations(model, alone)[0].tokens == translations(model, batch)[2].tokens

    source, (s,) = model.start(longer, beams=1)
    attention = model.decoder.attend(s[:, None], source)[:, 0]
    torch.testing.assert_close(attention.sum(1), torch.ones(3))
    assert not attention[longer.source == PAD].any()


def test_without_objects_g_o_avg_is_g_and_no_picture_is_a_zero_vector():
    g, averaging, batch = trained("g", picture_size=6), trained("g+o-avg"), make_batch()
    averaging.load_state_dict(g.state_dict())
    no_objects = with_crops(batch, mask=torch.tensor([[True, False, False, False]] * 2))
    torch.testing.assert_close(averaging(no_objects).objective, g(batch).objective)
    zero = with_crops(batch, rows=torch.tensor([1]), values=torch.zeros(1, 1, 7), mask=None)
    torch.testing.assert_close(averaging(zero).objective[1], averaging(batch).objective[1])


def test_the_blank_object_counts_as_real():
    blank, plain, batch = trained("g+o-rnn", blank_object=True), trained("g+o-rnn"), make_batch()
    plain.load_state_dict(blank.state_dict())
    crops = batch.features["crops"]
    crops.values[1, 2] = 0
    with_zeros = with_crops(batch, mask=torch.tensor([[True] * 4, [True, True, True, False]]))
    torch.testing.assert_close(blank(batch).objective[2], plain(with_zeros).objective[2])


@pytest.mark.parametrize(
    ("name", "matters"), [("g+o-avg", False), ("g+o-rnn", True), ("g+o-txt", True)]
)
def test_the_order_of_objects(name, matters):
    model, batch = trained(name), make_batch()
    reordered = with_crops(batch, values=batch.features["crops"].values[:, [0, 3, 1, 2]])
    before, after = (model(one).terms["kl"][0] for one in (batch, reordered))
    assert torch.isclose(before, after) != matters


def test_in_g_o_txt_the_picture_reaches_the_posterior_alone():
    model, batch, seen = trained("g+o-txt"), make_batch(), {}
    for name in ("posterior.M", "prior.M", "decoder.W_0", "decoder.U_a"):
        model.get_submodule(name).register_forward_hook(
            lambda _, __, out, name=name: seen.setdefault(name, []).append(out)
        )
    model(batch), model(with_crops(batch, values=torch.randn(2, 4, 7)))
    assert [name for name, outs in seen.items() if not torch.equal(outs[0], outs[-1])] == [
        "posterior.M"
    ]


@pytest.mark.parametrize("kl_weight", [0, 1])
def test_only_the_kl_trains_the_prior(kl_weight):
    model = trained("g+o-txt", kl_weight=kl_weight)
    model(make_batch()).objective.sum().backward()
    assert {bool(p.grad.any()) for p in model.prior.parameters()} == {bool(kl_weight)}
    assert all(p.grad.any() for p in model.posterior.parameters())


@pytest.mark.parametrize("name", ["nmt", "g"])
def test_the_search_scores_by_the_teacher_forced_likelihood(name):
    model, batch = trained(name).eval(), make_batch()
    model.W_o.bias.data[END] += 4
    for line, best in enumerate(translations(model, batch)):
        one = batch_of(batch.source[line : line + 1], torch.tensor([[*best.tokens, END]]), {})
        assert best.score == pytest.approx(-model(one).terms["nll"].item(), abs=1e-4)

        greedy, (memory, state) = [START], model.start(one, beams=1)
        while greedy[-1] != END and len(greedy) <= 6:
            log_p, state = model.step(torch.tensor([greedy[-1:]]), memory, state)
            first = END + (len(greedy) == 1)
            greedy.append(first + int(log_p[0, 0, first:].argmax()))
        assert translations(model, one, beam=1)[0].tokens == [t for t in greedy[1:] if t != END]


def test_repeating_every_sentence_leaves_the_loss_unchanged():
    model, batch = trained("vnmt"), make_batch()
    once = model(batch).objective.mean()
    model.noise = lambda like: NOISE.repeat(2, 1)
    twice = batch_of(batch.source.repeat(2, 1), batch.target.repeat(2, 1), {})
    torch.testing.assert_close(model(twice).objective.mean(), once)


def test_the_number_of_parameters_and_the_first_weights():
    nmt = build("nmt", vocabularies=(10_211, 13_180))
    assert sum(p.numel() for p in nmt.parameters()) == 11_936_380
    assert (
        nmt.decoder.U_a.weight.std().item() == pytest.approx(0.01, rel=0.02)
        and not nmt.W_o.bias.any()
    )
    code = build("vnmt", "toyama-code")
    for block in (
        code.encoder.fw.W.weight[256:512],
        code.decoder.Q.weight[:512],
        code.V.weight[:512],
        code.prior.A.weight,
    ):
        torch.testing.assert_close(block @ block.T, torch.eye(len(block)), atol=1e-4, rtol=0)
    assert code.decoder.O_s.weight.std().item() == pytest.approx(0.01, rel=0.02)


def test_annealing_and_free_bits():
    model, batch = trained("vnmt", kl_annealing_steps=8, kl_weight=2), make_batch()
    for model.num_updates, weight in ((2, 0.5), (20, 2)):
        losses = model(batch)
        torch.testing.assert_close(
            losses.objective, losses.terms["nll"] + weight * losses.terms["kl"]
        )
    losses = trained("vnmt", free_bits=1_000)(batch)
    torch.testing.assert_close(losses.objective, losses.terms["nll"] + 4_000)


def test_the_l2_term_reaches_every_parameter_before_the_clip(command, tmp_path):
    """So large a term outweighs the loss, and Adadelta's first step is then about its gradient."""

    def weights(name, **settings):
        settings |= {
            "optimizer": "adadelta",
            "schedule": "constant",
            "warmup_steps": 0,
            "max_steps": 1,
        }
        assert command("nmt", options=["--out", tmp_path / name], **settings).status == 0
        return torch.cat(
            [x.flatten() for x in load_file(tmp_path / name / "model.safetensors").values()]
        ).double()

    before, after = (
        weights("before", learning_rate=0),
        weights("after", learning_rate=1, l2=1e6, clip_norm=0.01),
    )
    torch.testing.assert_close(before - after, 0.01 * before / before.norm(), atol=2e-6, rtol=0.01)


@pytest.mark.parametrize("recipe", ["toyama", pytest.param("toyama-code", marks=pytest.mark.slow)])
def test_the_papers_stages_run_and_their_loss_falls(mmt, command, data, tmp_path, recipe):
    start = []
    for name, *features in (["nmt"], ["vnmt"], ["g", "crops"]):
        options = ["--recipe", recipe, "--out", tmp_path / name, *start]
        assert (
            command(
                name, *features, options=options, batch_size=8, max_steps=20, validate_every=10
            ).status
            == 0
        )
        first, last = metrics(tmp_path / name)
        assert last["val_nll"] < first["val_nll"]
        start = ["--from", tmp_path / name]
    assert {"train_kl", "val_kl", "active_dimensions"} < set(last)
    assert "Lower-cased and detokenized" in mmt("test", tmp_path / "g").out
    assert Corpus(data / "corpus").column("test", "references") == read_lines(data / "text/test.de")
    outcome = mmt("translate", tmp_path / "g", "--features", data / "crops", stdin=b"a man\n")
    assert "sees pictures in training only" in outcome.err
    assert outcome.out.splitlines() == load(tmp_path / "g").translate(["a man"])


@pytest.mark.slow
def test_with_free_bits_the_latent_is_alive(mmt, data, run):
    train(data / "corpus", "vnmt", "demo", run, settings={"max_steps": 400, "free_bits": 1})
    assert metrics(run)[-1]["active_dimensions"] == 16
    (report,) = json.loads(mmt("probe", run, "--split=val", "--json").out)
    rise = report["latent"]["rise_shuffled"]
    assert rise["score"] > 1 and rise["p_value"] < 0.05


def test_z_can_be_made_to_predict_the_words_and_the_picture():
    model = trained("g+o-avg", bag_of_words_weight=2, picture_prediction_weight=3)
    batch = make_batch()
    model.calibrate(batch.features)
    objective, terms, _ = model(batch)
    q, _ = model.latent_distributions(batch)
    z, h_f = q.mean + q.stddev * NOISE, model.encode(batch).extras["mean"]
    log_p = model.bag(torch.cat([z[0], h_f[0]])).log_softmax(0)
    torch.testing.assert_close(terms["bag_of_words"][0], -log_p[11] - log_p[END])
    pi = batch.features["crops"].values[:, 0]
    pi = (pi - pi.mean(0)) / pi.var(0, correction=0).mean().sqrt()
    error = (model.picture_decoder(z[[0, 2]]) - pi).square().mean(1)
    torch.testing.assert_close(terms["picture"], torch.stack([error[0], 0 * error[0], error[1]]))
    added = 2 * terms["bag_of_words"] + 3 * terms["picture"]
    torch.testing.assert_close(objective, terms["nll"] + terms["kl"] + added)
    for name in ("bag_of_words", "picture"):
        (grad,) = torch.autograd.grad(terms[name].sum(), model.W_pi.weight, retain_graph=True)
        assert grad.any()


def test_batch_norm_holds_the_posteriors_mean_away_from_the_priors():
    model, batch = trained("vnmt", posterior_batch_norm=0.5), make_batch()
    model.posterior.M.weight.data *= 100  # So that the norm's epsilon plays no part.
    q, p = model.latent_distributions(batch)
    torch.testing.assert_close((q.mean - p.mean).square().mean(0), torch.full((4,), 0.25))
    model.noise = torch.zeros_like
    assert model(batch_of([[5, END]], [[6, END]], {})).objective.isfinite().all()


def test_a_later_stage_can_add_every_cure(command, run, tmp_path):
    short = {"beam": 1, "max_output_length": 4}
    assert command("vnmt", options=["--out", tmp_path / "vnmt"], **short).status == 0
    cures = {"bag_of_words_weight": 1, "picture_prediction_weight": 1, "posterior_batch_norm": 0.5}
    options = ["--from", tmp_path / "vnmt"]
    assert command("g", "pooled", options=options, average=2, validate_every=2, **cures).status == 0
    assert metrics(run)[-1]["train_bag_of_words"] > 0 and metrics(run)[-1]["train_picture"] > 0
    assert load(run).model.batch_norm.mean.any()
