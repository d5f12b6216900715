"""The seven systems whose scores the two papers quote."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch
from torch.distributions import kl_divergence

from mmt_models.engine.systems import SYSTEMS
from mmt_models.models.base import Features, FeatureSpec
from mmt_models.tools.analysis.report import plot_curve
from tests.translation.conftest import (
    END,
    PAD,
    START,
    batch_of,
    build_model,
    metrics,
    one_of_each_family,
)
from tests.translation.test_models import assert_steps_follow_teacher_forcing

SEEING = ["trg-mul", "fusion-conv", "stochastic-attention", "huang", "deliberation"]
QUOTED = [*SEEING, "imagination", "latent-mmt"]
ITEMS = {"pooled": 1, "grid": 3, "crops": 3}
SIZES = {"embedding_size": 6, "hidden_size": 5, "latent_size": 4}
SIZES |= {"layers": 2, "width": 8, "feedforward": 8, "heads": 2}


def trained(name, **settings):
    """With every weight large enough to matter, and without dropout."""
    specs = {kind: FeatureSpec(kind, ITEMS[kind], 7) for kind in SYSTEMS[name].reads}
    model = build_model(name, "demo", (20, 20), specs, **SIZES | settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.3
    return model.eval()


def make_batch():
    """The middle sentence has no picture, and the last lacks one item of its grid and its crops."""
    source = [[5, 6, 7, END], [8, END, PAD, PAD], [9, 10, END, PAD]]
    target = [[11, END, PAD], [12, 13, END], [14, 15, END]]
    rows, mask = torch.tensor([0, 2]), torch.tensor([[True] * 3, [True, True, False]])
    features = {
        kind: Features(rows, torch.randn(2, items, 7), mask if items > 1 else None, None)
        for kind, items in ITEMS.items()
    }
    return batch_of(source, target, features)


def batch_for(name):
    batch = make_batch()
    return replace(batch, features={kind: batch.features[kind] for kind in SYSTEMS[name].reads})


def without_pictures(batch):
    none = {k: Features(x.rows[:0], x.values[:0], None, None) for k, x in batch.features.items()}
    return replace(batch, features=none)


def nll(model, batch):
    return model(batch).terms["nll"]


@pytest.mark.parametrize("name", QUOTED)
def test_it_decodes_as_it_scores_and_a_sentence_depends_on_its_own_inputs_alone(name):
    model, batch = trained(name), batch_for(name)
    assert_steps_follow_teacher_forcing(model, batch)
    before, ((kind, (rows, values, mask, _)),) = nll(model, batch), batch.features.items()
    items = 1 if mask is None else 2
    own = {kind: Features(rows[:1], values[1:, :items], None, None)}
    alone = batch_of([[9, 10, END]], [[14, 15, END]], own)
    torch.testing.assert_close(nll(model, alone), before[2:])
    values[1, :items], values[1, items:] = torch.randn(items, 7), torch.nan
    assert (nll(model, batch) != before).tolist() == [False, False, name in SEEING]


@pytest.mark.parametrize("is_half", [False, True])
@pytest.mark.parametrize("name", QUOTED)
def test_every_weight_learns_and_has_a_gradient_even_without_pictures(name, is_half):
    model, batch = trained(name).train(), batch_for(name)
    for given in (without_pictures(batch), batch):
        model.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
            losses = model(given)
        losses.objective.sum().backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert [key for key, parameter in model.named_parameters() if not parameter.grad.any()] == []


@pytest.mark.parametrize("name", QUOTED)
def test_it_starts_as_its_text_only_parent(name):
    """The picture has an effect from the start only in trg-mul and huang."""
    parent, batch = trained(SYSTEMS[name].family), batch_for(name)
    specs = {kind: FeatureSpec(kind, ITEMS[kind], 7) for kind in batch.features}
    model = build_model(name, "demo", (20, 20), specs, **SIZES).eval()
    assert not set(model.inherit(parent.state_dict())) & set(parent.state_dict())
    rows = [1] if name in ("trg-mul", "huang") else [0, 1, 2]
    torch.testing.assert_close(nll(model, batch)[rows], nll(parent, batch)[rows])
    if name == "deliberation":
        torch.testing.assert_close(model(batch).terms["draft"], parent(batch).objective)


def test_trg_mul_scales_the_embeddings_of_the_target():
    model, batch = trained("trg-mul"), batch_for("trg-mul")
    pi = batch.features["pooled"].values[0, 0]
    plain = trained("nmt")
    plain.load_state_dict(model.state_dict(), strict=False)
    plain.target_embeddings.weight.data *= (model.W_p.weight @ pi + model.W_p.bias).tanh()
    torch.testing.assert_close(nll(model, batch)[0], nll(plain, batch)[0])


def test_fusion_conv_follows_its_equations():
    model, batch = trained("fusion-conv"), batch_for("fusion-conv")
    c, t, reader = torch.randn(3, 1, 10), torch.randn(3, 1, 5), model.picture.grid
    a = reader.W_v(batch.features["grid"].values[0])
    d = ((model.W(t[0]) + reader.U(a)).tanh() @ reader.v.weight[0]).softmax(0) @ a
    f = model.at_context(c, t, None, model.encode(batch))[:, 0]
    torch.testing.assert_close(f[0], model.W_f(torch.cat([c[0, 0], d])))
    torch.testing.assert_close(f[1], model.W_f(torch.cat([c[1, 0], 0 * d])))


def test_the_mean_of_the_reinforce_gradient_is_the_gradient_of_the_expected_loss():
    model = trained("stochastic-attention").train()
    reader = model.picture.grid
    grid = Features(torch.tensor([0]), torch.randn(1, 3, 7), None, None)
    batch = batch_of([[5, END]], [[6, END, PAD]], {"grid": grid})
    chosen, estimate, expected = [], 0, 0
    reader.register_forward_hook(lambda _, __, read: chosen.append(read[0, 0, -1]))
    for cells in product(range(3), repeat=2):
        reader.choose = lambda _, left=iter([*cells, 0]): torch.tensor([[next(left)]])  # noqa: B008
        model.baseline.fill_(0.7)
        chosen.clear()
        losses, probability = model(batch), sum(chosen[:2]).exp()
        estimate += probability.detach() * losses.objective[0]
        expected += probability * losses.terms["nll"][0]
    weights = list(model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(x, weights, retain_graph=True) for x in (estimate, expected))
    )
    assert model.baseline.item() == pytest.approx(0.63 + 0.1 * losses.terms["nll"].item() / 2)


def test_training_samples_a_cell_and_translation_takes_the_likeliest():
    reader, al = trained("stochastic-attention").picture.grid, torch.tensor([0.2, 0.5, 0.3])
    log_al = al.log().expand(20_000, 3)
    assert reader.choose(log_al).eq(1).all()
    shares = reader.train().choose(log_al).bincount() / len(log_al)
    torch.testing.assert_close(shares, al, atol=0.02, rtol=0)


def test_soft_attention_draws_nothing():
    model = trained("stochastic-attention", soft_attention=True)
    batch = batch_for("stochastic-attention")
    torch.testing.assert_close(model.train()(batch).objective, nll(model.eval(), batch))


def test_huang_makes_one_pass_for_each_item():
    model, batch = trained("huang"), batch_for("huang")
    encoded, words = model.encode(batch), model.source_embeddings(batch.source[2, :3])
    w = model.to_word(batch.features["crops"].values[1, :2])
    x = torch.stack([torch.cat([w_k[None], words]) for w_k in w])
    passes = model.encoder(x, torch.ones(2, 4, dtype=torch.bool)).flatten(0, 1)
    assert encoded.mask.sum(1).tolist() == [3 * 5, 2, 2 * 4]
    torch.testing.assert_close(encoded.states[2][encoded.mask[2]], passes)
    torch.testing.assert_close(encoded.extras["mean"][2], passes.mean(0))


@pytest.mark.parametrize("prior", ["fixed", "conditional"])
def test_the_loss_of_latent_mmt(prior):
    model, batch = trained("latent-mmt", prior=prior, picture_weight=3, kl_weight=2), make_batch()
    pi = batch.features["pooled"].values[:, 0]
    model.calibrate(batch.features)
    q, p = model.latent_distributions(batch)
    translated = model.losses_given(batch, (q if prior == "fixed" else p).mean)
    torch.testing.assert_close(nll(model, batch), translated.terms["nll"])
    blind, _ = model.latent_distributions(without_pictures(batch))
    assert torch.equal(blind.mean, q.mean) == (prior == "fixed")

    with torch.random.fork_rng():
        z = q.sample()
    objective, terms, _ = model.train()(batch)
    pi = (pi - pi.mean(0)) / pi.var(0, correction=0).mean().sqrt()
    error = (pi - model.imagine(z * model.z_gate(z).sigmoid())[[0, 2]]).square().sum(1) / 2
    torch.testing.assert_close(terms["picture"], torch.stack([error[0], 0 * error[0], error[1]]))
    torch.testing.assert_close(terms["kl"], kl_divergence(q, p).sum(1))
    torch.testing.assert_close(objective, terms["nll"] + 3 * terms["picture"] + 2 * terms["kl"])
    (to_encoder,) = torch.autograd.grad(q.mean.sum(), model.encoder.fw.W.weight, allow_unused=True)
    assert to_encoder is None


def test_a_kl_below_the_floor_costs_the_floor():
    objective, terms, _ = trained("latent-mmt", kl_floor=500).train()(make_batch())
    torch.testing.assert_close(objective, terms["nll"] + terms["picture"] + 500)


def test_the_draft_is_the_first_decoders_greedy_translation():
    model = trained("deliberation")
    source = model.for_first(model.encode(batch_for("deliberation")))
    draft, mask = model.draft(source)
    states, _ = model.first.decode(torch.cat([torch.full((3, 1), START), draft[:, :-1]], 1), source)
    assert torch.equal(model.first.logits(states)[..., END:].argmax(-1)[mask] + END, draft[mask])
    for tokens, length, limit in zip(draft.tolist(), mask.sum(1), (16, 12, 14), strict=True):
        assert length == (tokens.index(END) + 1 if END in tokens else limit)


def test_the_first_word_of_the_second_pass_sees_the_end_of_the_draft():
    model, batch = trained("deliberation"), batch_for("deliberation")

    def first_step(*draft):
        tokens = torch.tensor([draft] * 3)
        model.draft = lambda _: (tokens, tokens != PAD)
        return model.step(torch.full((3, 1), START), *model.start(batch, 1))[0]

    assert not torch.allclose(first_step(5, 6, 7, END), first_step(5, 6, 8, END))
    torch.testing.assert_close(first_step(5, END), first_step(5, END, PAD))


@pytest.mark.trains
def test_imagination_learns_the_picture_and_translates_without_it(mmt, command, data, run):
    pace = {"max_steps": 100, "validate_every": 10, "learning_rate": 0.02}
    assert command("imagination", "pooled", margin=0.2, **pace).status == 0
    first, *_, last = metrics(run)
    assert last["val_imagination"] < 0.8 * first["val_imagination"]
    assert last["train_nll"] < first["train_nll"] / 2
    assert [axes.get_title() for axes in plot_curve(metrics(run)).axes] == ["nll", "imagination"]
    source = "--input", data / "text/test.en"
    without = mmt("translate", run, *source)
    seeing = mmt("translate", run, *source, "--image-list", data / "text/test.images")
    assert without.out == seeing.out and len(set(without.out.splitlines())) > 3
    assert "picture" not in without.err and "in training only" in seeing.err


def test_imaginations_loss_worked_by_hand():
    """v_hat is (1, 0), and so its cosines with the three pictures are 1, 0 and 0.6."""
    model = build_model("imagination", "demo", (9, 9), {"pooled": FeatureSpec("pooled", 1, 2)})
    model.imagine.load_state_dict({"weight": torch.zeros(2, 64), "bias": torch.tensor([1.0, 0])})
    values = torch.tensor([[[2.0, 0]], [[0, 1]], [[3, 4]]])
    pooled = Features(torch.tensor([0, 1, 3]), values, None, None)
    losses = model(batch_of([[5, END]] * 4, [[6, END]] * 4, {"pooled": pooled}))
    assert losses.terms["imagination"].tolist() == pytest.approx([0, (1.1 + 0.7) / 2, 0, 0.5 / 2])


@pytest.mark.parametrize("name", one_of_each_family(SEEING, ["deliberation", "trg-mul"]))
@pytest.mark.trains
def test_it_learns_a_word_that_only_the_picture_tells(name):
    """One of a picture's items says which of two words is meant, and the others are blank."""
    (kind,), answers = SYSTEMS[name].reads, torch.arange(12) % 2
    values = torch.zeros(12, ITEMS[kind], 7)
    values[torch.arange(12), torch.arange(12) % ITEMS[kind], answers] = 1
    features = {kind: Features(torch.arange(12), values, None, None)}
    batch = batch_of([[5, END]] * 12, [[6, 7 + x, END] for x in answers.tolist()], features)
    model = build_model(name, "demo", (9, 9), {kind: FeatureSpec(kind, ITEMS[kind], 7)}, **SIZES)
    model.calibrate(features)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(100):
        optimizer.zero_grad()
        model(batch).objective.mean().backward()
        optimizer.step()
    assert nll(model.eval(), batch).max() < math.log(2)  # what a guess would cost
