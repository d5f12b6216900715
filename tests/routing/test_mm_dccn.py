"""The weights of the released MM-DCCN layer carry over, as docs/capsroute/operator.md maps them."""

import pytest
import torch
from torch import nn

from capsroute import ContextRouting
from tests.routing.cases import error


class Released(nn.Module):
    """Algorithm 1 with that layer's names, and with means and norms over the whole batch."""

    def __init__(self, D, J):
        super().__init__()
        self.route_weights = nn.Parameter(nn.init.xavier_uniform_(torch.empty(D, J * D)))
        self.W_m, self.W_output = nn.Linear(D, D), nn.Linear(D, D)
        self.fusion_layer, self.J = nn.Linear(J * D, D), J

    def forward(self, context, U):
        (B, T, D), N, J = context.shape, U.shape[1], self.J
        votes, m = (U @ self.route_weights).view(B, N, J, D), context[:, :, None].repeat(1, 1, J, 1)

        def correlation(m):
            u, q = (x - x.mean() for x in (U, self.W_m(m)))
            norms = u.norm() * (T * J) ** 0.5 * q.norm() * N**0.5
            return (torch.einsum("bid,btjd->btji", u, q) / norms).tanh()

        b, rho = torch.zeros(B, T, J, N), correlation(m)
        for _ in range(3):
            v = torch.einsum("btji,bijd->btjd", b.softmax(-1) + rho, votes)
            m = m * self.W_output(v)
            rho = correlation(m)
            b = b + rho * torch.einsum("bijd,btjd->btji", votes, v)
        return self.fusion_layer(m.flatten(2))


@pytest.mark.parametrize(("N", "J"), [(196, 1), (10, 2)])
@torch.no_grad()
def test_at_the_papers_batch_size(N, J):
    D = 256
    theirs = Released(D, J)
    old, routing = theirs.state_dict(), ContextRouting(D, D, J, scale="none")
    routing.load_state_dict(
        {
            "vote_weight": old["route_weights"].view(D, J, D).permute(1, 2, 0),
            "query_weight": torch.zeros(D, D),
            "query_bias": torch.zeros(D),
            "gate_weight": old["W_output.weight"],
            "gate_bias": old["W_output.bias"],
            "fuse.weight": old["fusion_layer.weight"],
            "fuse.bias": old["fusion_layer.bias"],
        }
    )
    context, capsules = torch.randn(232, 16, D), torch.randn(232, N, D).relu()
    assert error(routing(context, capsules), theirs(context, capsules)) < 1e-3
