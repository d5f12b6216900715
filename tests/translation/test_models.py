"""The Transformer systems."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from mmt_experiments.table import read_table
from mmt_models import Attention, DataSpec, UserError, Vocabulary
from mmt_models.engine.runtime import PooledDropout
from mmt_models.engine.systems import SYSTEMS
from mmt_models.models.base import Features, FeatureSpec
from mmt_models.models.dccn import READERS
from mmt_models.models.layers import SmoothedLoss
from tests.translation.conftest import (
    END,
    PAD,
    RECURRENT,
    SMALL,
    START,
    TRANSFORMERS,
    batch_of,
    build_model,
)

SPECS = {"grid": FeatureSpec("grid", 4, 6), "regions": FeatureSpec("regions", 3, 2, ["a", "b c"])}
OF_LIN = [name for name in TRANSFORMERS if name not in ("imagination", "deliberation")]
MULTIMODAL = [name for name in OF_LIN if SYSTEMS[name].reads]
VARIANTS = [
    {},
    {"placement": "encoder"},
    {"reading_layers": 2},
    {"gated_ones": 8, "standardize": True},
    {"gated_ones": 5, "num_outputs": 3, "reader_heads": 1, "placement": "output"},
]


def build(name, recipe="quick", vocabulary=20, specs=SPECS, **overrides):
    features = {kind: specs[kind] for kind in SYSTEMS[name].reads}
    return build_model(name, recipe, (vocabulary, vocabulary), features, **overrides)


def trained(name, recipe="quick", **overrides):
    model = build(name, recipe, **SMALL | {"layers": 2} | overrides).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
    return model


def make_batch():
    """Three sentences, of which the middle one has no picture."""
    source = torch.tensor([[5, 6, 7, END], [8, END, PAD, PAD], [9, 10, END, PAD]])
    target = torch.tensor([[11, END, PAD], [12, 13, END], [14, 15, END]])
    rows, mask = torch.tensor([0, 2]), torch.tensor([[True, True, False], [True, False, False]])
    grid = Features(rows, torch.randn(2, 4, 6), None, None)
    return batch_of(
        source, target, {"grid": grid, "regions": Features(rows, torch.rand(2, 3, 2), mask, None)}
    )


@pytest.mark.parametrize("recipe", ["quick", "tiny", "paper"])
@pytest.mark.parametrize("name", OF_LIN)
def test_cached_steps_give_the_teacher_forced_probabilities(name, recipe):
    assert_steps_follow_teacher_forcing(trained(name, recipe), make_batch())


def assert_steps_follow_teacher_forcing(model, batch):
    wanted = model(batch).terms["nll"]
    memory, state = model.start(batch, beams=2)
    found, alive = torch.zeros(3, 2), torch.arange(3)
    previous = torch.full((3,), START)
    for position in range(3):
        log_p, state = model.step(previous[:, None].expand(-1, 2), memory, state)
        previous = batch.target[alive, position]
        found[alive] -= log_p[torch.arange(len(alive)), :, previous]
        goes_on = previous != END
        memory, state = memory.select(goes_on), [x[goes_on.repeat_interleave(2)] for x in state]
        alive, previous = alive[goes_on], previous[goes_on]
    torch.testing.assert_close(found, wanted[:, None].expand(-1, 2), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_each_kind_of_feature_changes_its_own_sentence_only(name):
    model, batch = trained(name), make_batch()
    for kind in SYSTEMS[name].reads:
        before = model(batch).objective
        batch.features[kind].values[1] = torch.rand_like(batch.features[kind].values[1])
        assert (model(batch).objective != before).tolist() == [False, False, True]


@pytest.mark.parametrize("reader", READERS)
def test_padded_regions_never_matter(reader):
    model, batch = trained("dccn", regions_reader=reader), make_batch()
    before = model(batch).objective
    regions = batch.features["regions"]
    regions.values[~regions.mask] = float("nan")
    after = model(batch).objective
    after.sum().backward()
    assert torch.equal(after, before) and all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("name", MULTIMODAL)
def test_no_picture_is_an_empty_mask_and_leaves_no_parameter_without_a_gradient(name):
    model, batch = trained(name), make_batch()
    masked = {
        k: f._replace(mask=torch.zeros(f.values.shape[:2]).bool())
        for k, f in batch.features.items()
    }
    absent = {k: Features(f.rows[:0], f.values[:0], None, None) for k, f in batch.features.items()}
    loss = model(replace(batch, features=absent)).objective
    torch.testing.assert_close(loss, model(replace(batch, features=masked)).objective)
    loss.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_fresh_dccn_is_its_transformer():
    dccn, transformer, batch = build("dccn").eval(), build("transformer").eval(), make_batch()
    assert not transformer.load_state_dict(dccn.state_dict(), strict=False).missing_keys
    torch.testing.assert_close(dccn(batch).objective, transformer(batch).objective)


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
@pytest.mark.parametrize("reader", ["routing", "attention"])
def test_each_variant_decodes_as_it_trains_and_uses_all_its_weights(reader, variant):
    model, batch = trained("dccn-global", "tiny", grid_reader=reader, **variant), make_batch()
    assert_steps_follow_teacher_forcing(model, batch)
    model(batch).objective.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_each_fresh_variant_of_routing_is_its_transformer(variant):
    dccn, transformer = build("dccn", "tiny", **variant).eval(), build("transformer", "tiny").eval()
    assert not transformer.load_state_dict(dccn.state_dict(), strict=False).missing_keys
    batch = make_batch()
    torch.testing.assert_close(dccn(batch).objective, transformer(batch).objective)


def test_gated_ones_bring_the_picture_even_to_a_context_of_zeros():
    def read(ones):
        reader = trained("dccn-global", gated_ones=ones).picture.grid
        mask = torch.ones(2, 4, dtype=torch.bool)
        return reader(torch.zeros(2, 1, 32), reader.look(torch.randn(2, 4, 6), mask), mask)

    assert torch.equal(*read(0)) and not torch.allclose(*read(8))


def test_standardised_features_may_have_any_offset_and_size():
    model, batch = trained("dccn-global", standardize=True), make_batch()
    losses = []
    for size, offset in ((1, 0), (50, torch.arange(6.0))):
        grid = batch.features["grid"]
        features = {"grid": grid._replace(values=size * (grid.values + offset))}
        model.calibrate(features)
        losses.append(model(replace(batch, features=features)).objective)
    torch.testing.assert_close(*losses)


def test_the_gain_scales_what_sets_the_softmax():
    def first_weights(gain):
        torch.manual_seed(0)
        picture = build("dccn-attend-regions", init_gain=gain).picture
        return picture.grid.routing.vote_weight, picture.regions.attention.query.weight

    torch.testing.assert_close(first_weights(4), [4 * x for x in first_weights(1)])


@pytest.mark.parametrize(
    ("settings", "layers"),
    [
        ({}, [2, 3]),
        ({"layers": 1}, [0]),
        ({"layers": 7}, [4, 5, 6]),
        ({"placement": "encoder"}, [3]),
    ],
)
def test_quick_reads_in_the_last_half_of_any_decoder(settings, layers):
    assert sorted(build("dccn-global", **settings).readers) == layers


@pytest.mark.parametrize("name", [*TRANSFORMERS, *RECURRENT])
def test_a_model_built_without_settings_is_the_one_with_the_defaults(name):
    system = SYSTEMS[name]
    data = DataSpec(Vocabulary(9), Vocabulary(9), {x: FeatureSpec(x, 1, 3) for x in system.reads})
    features = {kind: Features(torch.tensor([0]), torch.randn(1, 1, 3)) for kind in system.reads}
    batch, losses = batch_of([[5, 6, 2]], [[7, 2]], features), []
    for settings in (system.preset, system.resolve({**system.preset, "joint_vocabulary": False})):
        torch.manual_seed(0)
        losses.append(system.build(settings, data)(batch).objective.item())
    assert losses[0] == losses[1]


def test_quick_has_the_routing_reader_of_the_masking_table():
    (row,) = (row for row in read_table("masking").rows if row.label == "routing")
    assert str(build(row.model)) == str(build(row.model, **row.settings))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"placement": "context", "reading_layers": 5}, "at most 4"),
        ({"placement": "encoder", "reading_layers": 2}, "at most 1"),
        ({"reader_heads": 3}, "multiple of reader_heads"),
    ],
)
def test_readers_that_cannot_be_built(settings, message):
    with pytest.raises(UserError, match=message):
        build("dccn-attend-grid", **settings)


def parameters_at_paper(name):
    """On Multi30K, 5,000 merges give a vocabulary of a little more than that."""
    specs = SPECS | {"grid": FeatureSpec("grid", 196, 1024)}
    with torch.device("meta"):
        return sum(p.numel() for p in build(name, "paper", 5_060, specs).parameters())


@pytest.mark.parametrize(
    ("name", "published"),
    [("encoder-attention", 1.1e6), ("doubly-attention", 4.0e6), ("dccn", 1.0e6)],
)
def test_the_published_numbers_of_parameters(name, published):
    plain = parameters_at_paper("transformer")
    assert plain == pytest.approx(16.1e6, rel=0.15)
    assert parameters_at_paper(name) - plain == pytest.approx(published, rel=0.15)


def test_each_ablation_has_the_readers_of_its_name():
    def readers(name):
        return [type(reader).__name__[:-6] for reader in build(name).picture.readers.values()]

    assert readers("dccn-attend-regions") == ["Routing", "Attention"]
    assert readers("dccn-attend-grid") == ["Attention", "Routing"]
    assert readers("dccn-attend-both") == ["Attention", "Attention"]
    assert readers("dccn-unguided") == ["Agreement", "Agreement"]


@pytest.mark.parametrize("is_half", [False, True])
def test_attention_is_pytorchs(is_half):
    ours, theirs = Attention(8, 2), torch.nn.MultiheadAttention(8, 2, batch_first=True)
    theirs.out_proj = ours.output
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight])
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, ours.key_value.bias])
    x, y, mask = torch.randn(2, 3, 8), torch.randn(2, 2, 8), torch.tensor([[1, 1], [1, 0]]).bool()
    with torch.autocast("cpu", torch.bfloat16, enabled=is_half):
        found = ours.output(ours.context(x, ours.key_value(y), mask))
    tolerance = {"atol": 0.02, "rtol": 0} if is_half else {}
    torch.testing.assert_close(found.float(), theirs(x, y, y, ~mask)[0], **tolerance)
    assert (found.dtype == torch.bfloat16) == is_half


def test_both_losses_and_their_gradients_are_pytorchs():
    logits, target = torch.randn(5, 9, requires_grad=True), torch.arange(5)
    found, weights = SmoothedLoss.apply(logits, target, 0.1), [*torch.rand(2, 5)]
    wanted = [cross_entropy(logits, target, label_smoothing=x, reduction="none") for x in (0.1, 0)]
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, weights) for x in (found, wanted)))


def test_dropout_keeps_the_mean_and_changes_its_mask():
    dropout, ones = PooledDropout(0.2), torch.ones(300, 300)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == [0, 1.25] and first.mean().item() == pytest.approx(
        1, abs=0.01
    )
    assert (first != second).float().mean().item() == pytest.approx(2 * 0.2 * 0.8, abs=0.01)
