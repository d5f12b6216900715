"""MIND (Li et al. 2019) and ComiRec-DR (Cen et al. 2020), beside mean pooling and most-popular.

python -m examples.recommender reviews.txt.gz

The file has a line `user item` for each event, in the order of time. A tenth of the users is held
out for the test, and another for validation. From the first 80% of each one's items, a model picks
50 that the user has not had yet, and these are scored against the other 20%.
"""

import argparse
import gzip
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

import capsroute

HISTORY, WIDTH, BATCH, NEGATIVES, TOP = 20, 64, 512, 1_024, 50


def read_users(path: Path) -> list[list[int]]:
    """Each user's items, numbered from 1. The 0 is for padding."""
    users, items = defaultdict(list), dict[str, int]()
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            if len(fields := line.split()) == 2:
                users[fields[0]].append(items.setdefault(fields[1], len(items) + 1))
            elif fields:
                raise SystemExit(f"{path}, line {number}: expected `user item`, got {line!r:.60}")
    return [history for history in users.values() if len(history) > 1]


def latest(items: list[int]) -> list[int]:
    """The newest item first, so that a place in the history means the same for every user."""
    return (items[: -HISTORY - 1 : -1] + [0] * HISTORY)[:HISTORY]


def plain_layer(items: Tensor, weight: Tensor, mask: Tensor, logits: Tensor | None) -> Tensor:
    """What `DynamicRouting` does, as one writes it in PyTorch."""
    if logits is None:
        votes = torch.einsum("ijdk,bik->bjid", weight, items).contiguous()
        b = items.new_zeros(len(items), weight.shape[1], 1, HISTORY)
    else:  # All interests share one vote for each item.
        votes, b = (items @ weight[0].T)[:, None], logits.mT[:, None]
    for iteration in range(3):
        c = b.softmax(1 if logits is None else 2) * mask[:, None, None]
        v = capsroute.squash(c @ (votes if iteration == 2 else votes.detach()))
        if iteration < 2:
            b = b + v @ votes.detach().mT
    return v.flatten(1, 2)


class Recommender(nn.Module):
    def __init__(self, kind: str, items: int, layer: str, interests: int = 4) -> None:
        super().__init__()
        self.kind, self.layer, self.items = kind, layer, nn.Embedding(items + 1, WIDTH)
        nn.init.normal_(self.items.weight, std=0.1)
        places = HISTORY if kind == "comirec-dr" else None
        self.routing = capsroute.DynamicRouting(
            WIDTH, WIDTH, interests, places, one_matrix=places is None, detach=True
        )
        # All places start alike, or each item would have to be learnt anew for each place.
        with torch.no_grad():
            self.routing.vote_weight[:] = 0.25 * torch.randn(self.routing.vote_weight.shape[-3:])
        self.output = nn.Linear(WIDTH, WIDTH)

    def forward(self, history: Tensor) -> Tensor:
        """[B, interests, WIDTH]"""
        items, mask = self.items(history), history > 0
        if self.kind == "mean":
            return self.output((items * mask[..., None]).sum(1, True) / mask.sum(1)[:, None, None])
        shape = len(history), HISTORY, self.routing.num_outputs
        logits = torch.randn(shape) if self.kind == "mind" else None
        if self.layer == "plain":
            return self.output(plain_layer(items, self.routing.vote_weight, mask, logits))
        return self.output(self.routing(items, mask, initial_logits=logits))

    def scores(self, history: Tensor) -> Tensor:
        """Each item's match with the interest that suits it best."""
        return (self(history) @ self.items.weight.T).amax(1)


def step(
    model: Recommender, optimizer: torch.optim.Optimizer, rows: Tensor, as_published: bool = False
) -> None:
    """A row is a next item and its history. That item must score above random ones.

    Each of those meets the interest that suits it best, as it will when items are picked. As
    published, they all meet the next item's interest, and then the others go unchecked.
    """
    negatives = torch.randint(1, model.items.num_embeddings, (NEGATIVES,))
    wanted, others = model.items(torch.cat([rows[:, 0], negatives])).split([len(rows), NEGATIVES])
    interests = model(rows[:, 1:])
    right, nearest = (interests * wanted[:, None]).sum(2).max(1)
    rivals = interests[torch.arange(len(rows)), nearest, None] if as_published else interests
    wrong = (rivals @ others.T).max(1).values
    optimizer.zero_grad()
    (torch.logaddexp(right, wrong.logsumexp(1)) - right).mean().backward()
    optimizer.step()


@torch.no_grad()
def evaluate(scores_of: Callable[[Tensor], Tensor], users: list[list[int]]) -> str:
    recall = ndcg = 0.0
    gains = 1 / torch.arange(2, TOP + 2).log2()
    for first in range(0, len(users), 128):
        halves = [(u[: len(u) * 4 // 5], u[len(u) * 4 // 5 :]) for u in users[first : first + 128]]
        scores = scores_of(torch.tensor([latest(past) for past, _ in halves]))
        for row, (past, future) in zip(scores, halves, strict=True):
            picks = row.index_fill(0, torch.tensor([0, *past]), -torch.inf).topk(min(TOP, len(row)))
            hits = torch.isin(picks.indices, torch.tensor(future)) & picks.values.isfinite()
            recall += hits.sum().item() / len(set(future))
            ndcg += (gains[: len(hits)][hits].sum() / gains[: len(set(future))].sum()).item()
    return f"Recall@{TOP} {recall / len(users):.2%}, NDCG@{TOP} {ndcg / len(users):.2%}"


def report(scores_of: Callable[[Tensor], Tensor], users: list[list[int]]) -> str:
    busy = [user for user in users if len(user) >= HISTORY]
    apart = (
        f"; {len(busy)} users with {HISTORY} events or more: {evaluate(scores_of, busy)}"
        if busy
        else ""
    )
    return evaluate(scores_of, users) + apart


def main(arguments: list[str] | None = None) -> None:
    kinds = ["popular", "mean", "mind", "comirec-dr"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--models", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--layer", choices=["capsroute", "plain"], default="capsroute")
    parser.add_argument("--interests", type=int, default=4)
    parser.add_argument("--loss", choices=["best-interest", "published"], default="best-interest")
    parser.add_argument("--users", choices=["test", "validation"], default="test", help="to score")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timed-steps", type=int, default=50, help="of each layer, at the end")
    options = parser.parse_args(arguments)
    users = read_users(options.file)
    if len(users) < 10:
        raise SystemExit(
            f"{options.file} has {len(users)} users with two items or more; it needs 10."
        )
    held_out, items = users[4 if options.users == "test" else 9 :: 10], max(map(max, users))
    training = [user for i, user in enumerate(users) if i % 5 != 4]
    rows = torch.tensor([[u[i], *latest(u[:i])] for u in training for i in range(1, len(u))])

    for kind in options.models:
        if kind == "popular":
            counts = (
                torch.tensor([i for u in training for i in u]).bincount(minlength=items + 1).float()
            )
            print(f"popular: {report(lambda h, c=counts: c.expand(len(h), -1), held_out)}")  # type: ignore[misc]
            continue
        torch.manual_seed(options.seed)
        model = Recommender(kind, items, options.layer, options.interests)
        # At the embeddings' rate, the matrices of the places would soon have nothing in common.
        others = [*model.items.parameters(), *model.output.parameters()]
        groups = [{"params": others}, {"params": model.routing.parameters(), "lr": 0.0005}]
        optimizer = torch.optim.Adam(groups, lr=0.01, fused=True)  # type: ignore[arg-type]
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
        for _ in range(options.steps):
            step(
                model,
                optimizer,
                rows[torch.randint(len(rows), (BATCH,))],
                options.loss == "published",
            )
            schedule.step()
        print(f"{kind}: {report(model.scores, held_out)}", flush=True)

        times: dict[str, list[float]] = {"capsroute": [], "plain": []}
        for _ in range(options.timed_steps if kind != "mean" else 0):
            batch = rows[torch.randint(len(rows), (BATCH,))]
            for model.layer, record in times.items():
                start = time.perf_counter()
                step(model, optimizer, batch, options.loss == "published")
                record.append(1e3 * (time.perf_counter() - start))
        if times["plain"]:
            ours, plain = map(median, times.values())
            print(f"  a step: capsroute {ours:.1f} ms, plain {plain:.1f} ms, {plain / ours:.2f}x")


if __name__ == "__main__":
    main()
