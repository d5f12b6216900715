"""Checks and times every plan at these sizes, and keeps the times for later programs.

A size may have several values; every combination is tuned, for inference and for training. Each
plan is first tried in a process of its own, so that one that crashes or hangs is merely left out.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, get_args

import torch

from capsroute.agreement.functional import dynamic_routing
from capsroute.agreement.module import DynamicRouting
from capsroute.context.module import ContextRouting
from capsroute.runtime import dispatch
from capsroute.runtime.cache import Key, Record
from capsroute.runtime.checks import BackendName
from capsroute.runtime.tuner import is_turned_off
from capsroute.runtime.workers import Kind, in_process, kind_of, try_every_plan

CONTEXT, AGREEMENT = "context_routing", "dynamic_routing"
Calls = Iterator[tuple[str, Callable[[], object]]]  # each with the name of its mode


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
        each.add_argument("--backend", choices=get_args(BackendName), default="auto")
        each.add_argument(
            "--timeout", type=positive, default=300, help="seconds for each plan (%(default)s)"
        )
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
    clock, cache = dispatch.tuner.clock, dispatch.tuner.cache
    if clock.device_type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("PyTorch finds no GPU. On a CPU there is nothing to tune.")
    if is_turned_off():
        raise RuntimeError("CAPSROUTE_TUNE=0 turns tuning off. Unset it.")
    records: dict[Key, Record] = {}
    for B, T, N in product(options.batch, options.tokens, options.capsules):
        # This process leaves the card alone, which may allow only one at a time.
        kinds = in_process(options.timeout, kinds_of_call, options, B, T, N)
        new = [kind for kind in kinds.values() if kind.key not in records]
        records |= try_every_plan(new, options.timeout)
        for mode, kind in kinds.items():
            show(f"B={B} T={T} N={N}, {mode}", records[kind.key])
    if not any(record.passed for record in records.values()):
        raise RuntimeError("Nothing was timed: no kernel takes these calls, or none has passed.")
    if cache.write_error:
        raise RuntimeError(f"The times were not kept: {cache.write_error}. Set CAPSROUTE_CACHE.")
    print(f"The times are kept in {cache.folder(torch.device(clock.device_type))}.")


def kinds_of_call(options: argparse.Namespace, B: int, T: int, N: int) -> dict[str, Kind]:
    """By mode. They come from real calls, so that they are those that a program will make."""
    if options.tf32:
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    device = torch.device(dispatch.tuner.clock.device_type)
    like = {"device": device, "dtype": getattr(torch, options.dtype)}
    mask = torch.ones(B, N, dtype=torch.bool, device=device) if options.mask else None
    calls = _context_calls if options.operator == CONTEXT else _agreement_calls
    kinds = {}
    for mode, call in calls(options, B, T, N, mask, like):
        with torch.set_grad_enabled(mode.startswith("training")):
            if kind := kind_of(call):
                kinds[mode] = kind
    return kinds


def _context_calls(options: Any, B: int, T: int, N: int, mask: Any, like: dict[str, Any]) -> Calls:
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
    yield "training", lambda: module(context, capsules.detach().requires_grad_(), mask)
    yield "training on frozen capsules", lambda: module(context, capsules, mask)
    yield "inference", lambda: module.eval()(context, capsules, mask)
    yield "prepared", lambda: module(context, module.prepare(capsules, mask))


def _agreement_calls(
    options: Any, B: int, _: int, N: int, mask: Any, like: dict[str, Any]
) -> Calls:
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
    call = partial(route, inputs, mask=mask, **given)
    yield "training", call
    if options.initial_logits:
        learnt = given["initial_logits"].detach().requires_grad_()
        yield "training the logits too", partial(call, initial_logits=learnt)
    yield "inference", call


def show(title: str, record: Record) -> None:
    print(f"{title}; microseconds of the device (and of the host)")
    for name, timings in record.passed.items():
        cells = (f"{way} {t.device * 1e6:8.1f} ({t.host * 1e6:7.1f})" for way, t in timings.items())
        print(f"  {name:22}", *cells, sep="  ", flush=True)
    for reason in record.failed.values():
        print(f"  {reason}", flush=True)
