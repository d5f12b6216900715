"""Checks and times every plan at these sizes, and keeps the times for later programs.

A size may have several values; every combination is tuned, for inference and for training.
"""

import argparse
import os
from functools import partial
from itertools import product
from typing import Any

import torch

from capsroute import dispatch
from capsroute.agreement import dynamic_routing
from capsroute.backends.calls import AGREEMENT, CONTEXT
from capsroute.layer import DynamicRouting
from capsroute.modules import ContextRouting
from capsroute.options import BACKEND_NAMES
from capsroute.tuner import Key, Record


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    operators = parser.add_subparsers(dest="operator", required=True)
    context = operators.add_parser(CONTEXT, help="context-guided routing")
    votes = operators.add_parser(AGREEMENT, help="routing by agreement")
    sizes: dict[str, Any] = {"type": positive, "nargs": "+", "action": "extend", "required": True}
    for each, over in ((context, "inputs"), (votes, "outputs")):
        each.add_argument("--batch", **sizes, help="B")
        if each is context:
            each.add_argument("--tokens", **sizes, help="T")
        each.add_argument("--capsules", **sizes, help="N, or the number of inputs I")
        each.add_argument("--width", type=positive, required=True, help="Dm, or the votes' D")
        each.add_argument("--outputs", type=positive, default=1, required=each is votes, help="J")
        each.add_argument("--iterations", type=positive, default=3)
        each.add_argument("--softmax-over", choices=["inputs", "outputs"], default=over)
        each.add_argument("--mask", action="store_true", help="calls will have a mask")
        each.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
        each.add_argument("--tf32", action="store_true", help="float32 products may use TF32")
        each.add_argument("--backend", choices=BACKEND_NAMES, default="auto")
    context.add_argument("--capsule-width", type=positive, help="Du, if it is not Dm")
    context.add_argument("--dropout", action="store_true", help="training will use dropout")
    votes.add_argument("--initial-logits", action="store_true", help="calls will give them")
    votes.add_argument("--detach", action="store_true", help="calls will have detach=True")
    votes.add_argument("--input-weights", action="store_true", help="calls will give them")
    votes.add_argument("--output-mask", action="store_true", help="calls will give one")
    votes.add_argument("--input-dim", type=positive, help="K: tune DynamicRouting, not given votes")
    votes.add_argument(
        "--weights",
        choices=["output", "pair", "one"],
        default="output",
        help="the layer has a matrix for each output, one for each pair, or one in all",
    )
    votes.set_defaults(tokens=[1])


def run(options: argparse.Namespace) -> None:
    tuner = dispatch.tuner
    if tuner.clock.device_type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no GPU. On a CPU there is nothing to tune.")
    if os.environ.get("CAPSROUTE_TUNE") == "0":
        raise RuntimeError("CAPSROUTE_TUNE=0 turns tuning off. Unset it.")
    if options.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    tuner.tries_everything, device = True, torch.device(tuner.clock.device_type)
    like = {"device": device, "dtype": getattr(torch, options.dtype)}
    call = _call_context if options.operator == CONTEXT else _call_votes
    for B, T, N in product(options.batch, options.tokens, options.capsules):
        known = set(tuner.records)
        mask = torch.ones(B, N, dtype=torch.bool, device=device) if options.mask else None
        call(options, B, T, N, mask, like)
        for (key, is_fixed), record in tuner.records.items():
            if (key, is_fixed) not in known:
                _show(f"B={B} T={T} N={N}", key, record)
    if not any(record.passed for record in tuner.records.values()):
        raise RuntimeError("Nothing was timed: no kernel takes these calls, or memory ran out.")
    if tuner.write_error:
        raise RuntimeError(f"The times were not kept: {tuner.write_error}. Set CAPSROUTE_CACHE.")
    print(f"The times are kept in {tuner.folder(device)}.")


def _call_context(options: Any, B: int, T: int, N: int, mask: Any, like: dict[str, Any]) -> None:
    Dm, Du = options.width, options.capsule_width or options.width
    module = ContextRouting(
        Dm,
        Du,
        options.outputs,
        iterations=options.iterations,
        softmax_over=options.softmax_over,
        dropout=0.1 * options.dropout,
        backend=options.backend,
        **like,
    )
    context, capsules = torch.zeros(B, T, Dm, **like), torch.zeros(B, N, Du, **like)
    module(context, capsules, mask)
    with torch.no_grad():
        module.eval()(context, capsules, mask)
        module(context, module.prepare(capsules, mask))


def _call_votes(options: Any, B: int, _: int, N: int, mask: Any, like: dict[str, Any]) -> None:
    J, K = options.outputs, options.input_dim
    names = "iterations", "softmax_over", "detach", "backend"
    settings = {name: getattr(options, name) for name in names}
    route: Any = partial(dynamic_routing, **settings)
    if K:
        count, is_one = N if options.weights == "pair" else None, options.weights == "one"
        route = DynamicRouting(K, options.width, J, count, one_matrix=is_one, **settings, **like)
    inputs = torch.zeros((B, N, K) if K else (B, N, J, options.width), requires_grad=True, **like)
    extras = {
        "initial_logits": torch.zeros(B, N, J, **like),
        "input_weights": torch.ones(B, N, **like),
        "output_mask": torch.ones(B, J, dtype=torch.bool, device=like["device"]),
    }
    given = {name: x for name, x in extras.items() if getattr(options, name)}
    for is_training in (True, False):
        with torch.set_grad_enabled(is_training):
            route(inputs, mask=mask, **given)


def _show(sizes: str, key: Key, record: Record) -> None:
    is_prepared = key.request.operator == CONTEXT and key.request.flags[1]
    mode = "training" if key.with_backward else "prepared" if is_prepared else "inference"
    print(f"{sizes}, {mode}; microseconds of the device (and of the host)")
    for name, timings in record.passed.items():
        cells = (f"{way} {t.device * 1e6:8.1f} ({t.host * 1e6:7.1f})" for way, t in timings.items())
        print(f"  {name:22}", *cells, sep="  ", flush=True)
    for reason in record.failed.values():
        print(f"  {reason}")
