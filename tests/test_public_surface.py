"""What programs and saved weights rely on. A released line here may be added to, never changed."""

import doctest
import inspect
import re

import pytest
import torch

import capsroute
import mmt_models
from tests.programs import python

SIGNATURES = {
    capsroute.context_routing: (
        "(context, capsules, vote_weight, query_weight, gate_weight, query_bias=None, "
        "gate_bias=None, *, mask=None, iterations=3, softmax_over='inputs', scale='mean', "
        "dropout_p=0.0, eps=1e-06, backend='auto')"
    ),
    capsroute.dynamic_routing: (
        "(votes, initial_logits=None, *, mask=None, output_mask=None, input_weights=None, "
        "iterations=3, softmax_over='outputs', detach=False, squash_output=True, "
        "squash_constant=1.0, bias=None, accumulate=True, similarity='dot', "
        "return_couplings=False, backend='auto')"
    ),
    capsroute.DynamicRouting: (
        "(input_dim, output_dim, num_outputs, num_inputs=None, *, one_matrix=False, "
        "learn_logits=False, iterations=3, softmax_over='outputs', detach=False, "
        "squash_output=True, squash_constant=1.0, bias=False, accumulate=True, similarity='dot', "
        "backend='auto', device=None, dtype=None)"
    ),
    capsroute.DynamicRouting.forward: (
        "(self, capsules, mask=None, initial_logits=None, output_mask=None, "
        "input_weights=None, return_couplings=False)"
    ),
    capsroute.squash: "(s, dim=-1, constant=1.0)",
    capsroute.DynamicRouting.chosen_backend: "(self)",
    capsroute.available_backends: "()",
    capsroute.calls_by_plan: "()",
    capsroute.ConvRouting: (
        "(input_dim, output_dim, num_outputs, kernel_size, *, stride=1, padding=0, dilation=1, "
        "transposed=False, iterations=3, softmax_over='outputs', detach=False, "
        "squash_output=True, squash_constant=1.0, bias=False, accumulate=True, similarity='dot', "
        "backend='auto', device=None, dtype=None)"
    ),
    capsroute.ConvRouting.forward: "(self, capsules)",
    capsroute.ContextRouting: (
        "(context_dim, capsule_dim, num_outputs=1, *, readout_dim=None, route_dim=None, bias=True, "
        "fuse=True, iterations=3, softmax_over='inputs', scale='mean', dropout=0.0, eps=1e-06, "
        "backend='auto', device=None, dtype=None)"
    ),
    capsroute.ContextRouting.forward: (
        "(self, context, capsules, mask=None, return_couplings=False)"
    ),
    capsroute.ContextRouting.chosen_backend: "(self)",
    capsroute.ContextRouting.prepare: "(self, capsules, mask=None)",
    capsroute.ContextRouting.trace: "(self, context, capsules, mask=None)",
    capsroute.RoutingAttention: (
        "(context_dim, capsule_dim=None, num_outputs=1, *, batch_first=False, readout_dim=None, "
        "route_dim=None, bias=True, iterations=3, softmax_over='inputs', scale='mean', "
        "dropout=0.0, eps=1e-06, backend='auto', device=None, dtype=None)"
    ),
    capsroute.add_adapters: "(layers, context_dim, capsule_dim, *, readout_dim=64, **options)",
    capsroute.Adapters.reading: "(self, capsules, mask=None)",
    capsroute.Adapters.remove: "(self)",
    capsroute.RoutingAttention.prepare: "(self, key, key_padding_mask=None)",
    capsroute.RoutingAttention.forward: (
        "(self, query, key, value, key_padding_mask=None, need_weights=True, attn_mask=None, "
        "average_attn_weights=True, is_causal=False)"
    ),
    mmt_models.train: (
        "(corpus, model, recipe, out, features=(), settings=None, *, "
        "allow_missing_pictures=False, device=None, start_from=None)"
    ),
    mmt_models.write_features: (
        "(out, kind, names, values, *, mask=None, boxes=None, class_names=())"
    ),
    mmt_models.add_reader: "(name, reader, reads, *, place='decoder')",
    mmt_models.Reader: "(feature_width, width, settings)",
    mmt_models.Reader.look: "(self, features, mask)",
    mmt_models.Reader.forward: "(self, states, seen, mask)",
    mmt_models.load: (
        "(run, features=(), *, device=None, beam=None, length_penalty=None, guidance=None, "
        "backend=None, allow_missing_pictures=False)"
    ),
    mmt_models.Translator.n_best: "(self, sentences, pictures=None, *, n, tokenized=False)",
    mmt_models.Translator.score: (
        "(self, sentences, translations, pictures=None, *, tokenized=False)"
    ),
    mmt_models.add_system: (
        "(name, build, *, base=None, settings=(), parts=None, preset=None, recipes=None, "
        "reads=None, also_reads=None, translates_with_pictures=None, tokenizer=None, "
        "starts_from=None)"
    ),
    mmt_models.prepare: (
        "(data, source, target, out, *, raw=False, hide=None, source_captions=None, "
        "target_captions=None)"
    ),
    mmt_models.extract_features: "(images, kind, out, *, device=None, **options)",
    mmt_models.evaluate: "(systems, *references, baselines=(), test=None, tokenize=None)",
    mmt_models.routing_weights: "(translator, sentences, pictures)",
    mmt_models.Translator.translate: (
        "(self, sentences, pictures=None, *, tokenized=False, allow_missing_pictures=False)"
    ),
}


def test_names():
    assert capsroute.__all__ == [
        "Adapters",
        "ContextRouting",
        "ConvRouting",
        "DynamicRouting",
        "PreparedCapsules",
        "RoutingAttention",
        "add_adapters",
        "available_backends",
        "calls_by_plan",
        "context_routing",
        "dynamic_routing",
        "squash",
    ]
    assert mmt_models.__all__ == [
        "AdditiveAttentionReader",
        "Attention",
        "Batch",
        "BidirectionalGRU",
        "CrossAttentionReader",
        "DCCN",
        "DataSpec",
        "EncoderOut",
        "FeatureSpec",
        "Features",
        "Hypothesis",
        "Losses",
        "Model",
        "MultimodalTransformer",
        "PictureReader",
        "Reader",
        "RecurrentModel",
        "Settings",
        "Standardize",
        "StandardizedLinear",
        "Tokenizer",
        "Transformer",
        "Translator",
        "UserError",
        "VNMT",
        "Vocabulary",
        "add_reader",
        "add_system",
        "evaluate",
        "explain_load",
        "extract_features",
        "from_pretrained",
        "load",
        "masked_mean",
        "prepare",
        "routing_weights",
        "section",
        "train",
        "write_features",
    ]


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == SIGNATURES[function]


def shapes(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def test_state_dict_keys():
    without_biases = {
        "vote_weight": (2, 3, 5),
        "query_weight": (5, 3),
        "gate_weight": (3, 3),
        "fuse.weight": (3, 6),
    }
    plain = without_biases | {"query_bias": (5,), "gate_bias": (3,), "fuse.bias": (3,)}
    assert shapes(capsroute.ContextRouting(3, 5, 2, bias=False)) == without_biases
    assert shapes(capsroute.ContextRouting(3, 5, 2)) == plain
    assert shapes(capsroute.RoutingAttention(3, 5, 2)) == {
        f"routing.{k}": v for k, v in plain.items()
    }
    assert shapes(capsroute.ContextRouting(7, 9, route_dim=4)) == shapes(
        capsroute.ContextRouting(4, 4)
    ) | {
        "context_in.weight": (4, 7),
        "capsule_in.weight": (4, 9),
        "context_out.weight": (7, 4),
    }
    with_readout = capsroute.ContextRouting(3, 5, 2, readout_dim=4)
    assert shapes(with_readout) == {
        "vote_weight": (2, 7, 5),
        "query_weight": (5, 7),
        "gate_weight": (7, 7),
        "query_bias": (5,),
        "gate_bias": (7,),
        "readout.weight": (3, 8),
    }
    assert shapes(
        capsroute.add_adapters([torch.nn.ReLU()], 3, 5, readout_dim=4, num_outputs=2)
    ) == {f"0.{k}": v for k, v in shapes(with_readout).items()}
    assert shapes(capsroute.DynamicRouting(3, 5, 2)) == {"vote_weight": (2, 5, 3)}
    assert shapes(capsroute.DynamicRouting(3, 5, 2, one_matrix=True)) == {"vote_weight": (1, 5, 3)}
    assert shapes(capsroute.DynamicRouting(3, 5, 2, 7, learn_logits=True)) == {
        "vote_weight": (7, 2, 5, 3),
        "initial_logits": (7, 2),
    }


def test_importing_and_calling_load_nothing_heavy_and_change_no_setting():
    program = """
import os, sys, warnings, torch
def settings():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(),
            torch.get_float32_matmul_precision(), dict(os.environ), list(warnings.filters))
before, modules = settings(), set(sys.modules)
import capsroute
assert settings() == before
x = torch.ones(1, 2, 4, requires_grad=True)
capsroute.ContextRouting(4, 4)(x, x).sum().backward()
heavy = {"triton", "torch._dynamo", "mmt_models", "setuptools"} & set(sys.modules) - modules
assert not heavy, heavy
"""
    python("-c", program)


@pytest.mark.parametrize("example", ["decoder_layer", "question_over_regions"])
@pytest.mark.first_case
def test_an_example_learns_on_a_fused_kernel(require, example):
    require("cpu")
    out = python("-W", "error:capsroute", "-m", f"examples.{example}").stdout
    first, *_, last = (float(line.split()[-1]) for line in out.splitlines() if "loss" in line)
    assert last < first / 2


@pytest.mark.parametrize("name", capsroute.__all__)
def test_the_examples_in_each_docstring(name):
    names = {"capsroute": capsroute, "torch": torch}
    found = doctest.DocTestFinder().find(getattr(capsroute, name), globs=names)
    assert next(test for test in found if test.name == name).examples
    assert not any(doctest.DocTestRunner().run(test).failed for test in found)


@pytest.mark.long
def test_mypy_finds_a_misspelt_option(tmp_path):
    program = """import capsroute
capsroute.ContextRouting(4, 4, scale="mean", iterations=2)
capsroute.ContextRouting(4, 4, scale="men")
capsroute.RoutingAttention(4, iteratons=2)
capsroute.DynamicRouting(4, 4, 2, backend="gpu")
"""
    (tmp_path / "program.py").write_text(program)
    report = python("-m", "mypy", tmp_path / "program.py", check=False).stdout
    assert re.findall(r"program\.py:(\d+): error", report) == ["3", "4", "5"], report
