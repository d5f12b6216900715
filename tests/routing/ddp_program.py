"""Two processes, one without a picture, get the gradients of one process with both batches."""

import os
import sys

import torch
import torch.distributed as dist

import tests.conftest  # noqa: F401  (It sets up the simulated back ends.)
from capsroute import DynamicRouting
from tests.routing.cases import is_near, make_module, placed_for
from tests.routing.test_module import make_data


def check(rank, backend):
    torch.manual_seed(0)
    module, (context, capsules, mask) = make_module(backend), make_data(backend, B=2)
    mask[1] = False
    wanted = torch.autograd.grad(
        module(context, capsules, mask).square().mean(), module.parameters()
    )
    parallel = torch.nn.parallel.DistributedDataParallel(module)
    for _ in range(2):  # A parameter without a gradient would only raise at the second step.
        parallel.zero_grad()
        mine = (
            (context[:1], capsules[:1], mask[:1]) if rank == 0 else (context[1:], capsules[1:, :0])
        )
        parallel(*mine).square().mean().backward()
    assert all(map(is_near, (p.grad for p in module.parameters()), wanted)), backend


def check_agreement(rank, backend):
    torch.manual_seed(0)
    module = DynamicRouting(12, 8, 3, **placed_for(backend))
    _, capsules, mask = make_data(backend, B=2)
    mask[1] = False
    (wanted,) = torch.autograd.grad(module(capsules, mask).mean(), module.vote_weight)
    parallel = torch.nn.parallel.DistributedDataParallel(module)
    parallel(*((capsules[:1], mask[:1]) if rank == 0 else (capsules[1:, :0],))).mean().backward()
    assert is_near(module.vote_weight.grad, wanted), backend


def work(rank, rendezvous, *backends):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    for backend in backends:
        check(rank, backend)
        if backend != "cuda":
            check_agreement(rank, backend)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.multiprocessing.spawn(work, tuple(sys.argv[1:]), nprocs=2)
