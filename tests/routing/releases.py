"""Programs on the public names. Run as a script in a release, it saves their weights and results.

It imports nothing of the tests, so that it runs beside any version of capsroute.
"""

import inspect
import sys

import torch
from safetensors.torch import save_file

import capsroute
from capsroute import ContextRouting, DynamicRouting, RoutingAttention

PAPER = {"bias": False, "softmax_over": "outputs", "scale": "none"}


def whole(module, x, U, mask):
    return module(x, U, mask)


def prepared(module, x, U, mask):
    return module(x[[1, 0]], module.prepare(U, mask)[[1, 0]])


def traced(module, x, U, mask):
    return torch.stack(tuple(module.trace(x, U, mask)))


def by_function(module, x, U, mask):
    weights = module.vote_weight, module.query_weight, module.gate_weight
    return capsroute.context_routing(x, U, *weights, mask=mask, iterations=2, scale="sqrt")


def attending(module, x, U, mask):
    return torch.cat(module(x, U, U, ~mask), -1)


def layer(module, x, U, mask):
    return module(U, mask)


def from_votes(module, x, U, mask):
    votes = torch.einsum("jdk,bik->bijd", module.vote_weight, U)
    return capsroute.dynamic_routing(votes, mask=mask, softmax_over="inputs")


def as_mind(module, x, U, mask):
    return torch.cat([y.flatten() for y in module(U, mask, U[..., :3], return_couplings=True)])


PROGRAMS = {
    "context": (ContextRouting, (6, 4, 2), {}, whole),
    "paper": (ContextRouting, (6, 4, 2), PAPER, whole),
    "projected": (ContextRouting, (6, 4), {"route_dim": 5, "fuse": False}, whole),
    "prepared": (ContextRouting, (6, 4), {}, prepared),
    "trace": (ContextRouting, (6, 4), {}, traced),
    "function": (ContextRouting, (6, 4, 2), {"bias": False}, by_function),
    "attention": (RoutingAttention, (6, 4), {"batch_first": True}, attending),
    "shared": (DynamicRouting, (4, 5, 3), {"detach": True}, layer),
    "pairs": (DynamicRouting, (4, 5, 3, 7), {"learn_logits": True}, layer),
    "votes": (DynamicRouting, (4, 5, 3), {}, from_votes),
    "mind": (DynamicRouting, (4, 5, 3), {"one_matrix": True}, as_mind),
}


def run(name, tensors, backend):
    """The result, and the gradients of the inputs and of the weights."""
    kind, sizes, options, program = PROGRAMS[name]
    module, prefix = kind(*sizes, **options, backend=backend), f"{name}.state."
    state = {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
    module.load_state_dict(state)
    x, U = (tensors[key].clone().requires_grad_() for key in ("context", "capsules"))
    out = program(module, x, U, tensors["mask"])
    leaves = [x, U, *module.parameters()]
    gradients = torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)
    return torch.cat([y.detach().flatten() for y in (out, *gradients)])


def save(path):
    torch.manual_seed(0)
    tensors = {"context": torch.randn(2, 3, 6), "capsules": torch.randn(2, 7, 4)}
    tensors["mask"] = torch.rand(2, 7) < 0.7
    for name, (kind, sizes, options, _) in PROGRAMS.items():
        if options.keys() <= inspect.signature(kind).parameters.keys():
            for key, x in kind(*sizes, **options).state_dict().items():
                tensors[f"{name}.state.{key}"] = (x + torch.randn_like(x) / 4) / 2
            tensors[f"{name}.results"] = run(name, tensors, "reference")
    save_file(tensors, path)


if __name__ == "__main__":
    save(sys.argv[1])
