"""`attend` as two library products with the capsules, and kernels over the rows between them.

A tile has ROWS (token, j) pairs and CAPSULES capsules, or all WIDTH features. GROUP is 0 for a
softmax over inputs. `dots` and `d_weights` come from the library, with rows of N numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.context.call import Call
from capsroute.context.tape import SCORE_PADDING, Factors
from capsroute.context.triton.scores import (
    coupling,
    load_statistics,
    my_rows,
    negative_power,
    over_outputs,
    padded,
    standardize,
    tanh_of_correlation,
)
from capsroute.context.triton.update import TritonLoop
from capsroute.runtime.launch import UNFUSED
from capsroute.runtime.tensors import bmm_fp32, ceil_div, round_up, zero_absent
from capsroute.runtime.tiles import LOWEST, is_present, load_tile, rounded, store_tile

TILE_ROWS, TILE_CAPSULES = 4, 128  # a warp for each row

# fmt: off


@triton.jit(do_not_specialize=["count", "sample_rows"])
def standardize_query(
    raw_query: tensor, z: tensor, query: tensor, row_scalars: tensor, query_sums: tensor,
    probes: tensor, count: tensor, sample_rows: tensor, Du: tensor, eps: tensor,
    ROWS: constexpr, WIDTH: constexpr,
) -> None:
    """q, centered and of unit length. Given z, `probes` gets each sample's q and then its z."""
    rows, features = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    valid = rows < count
    x = load_tile(raw_query, rows * Du, valid, features, Du).to(tl.float32)
    centered, _, query_norm = standardize(x, features, Du, eps)
    q = rounded(centered * query_norm[:, None], query.dtype.element_ty)
    store_tile(query, rows * Du, valid, features, Du, q)
    tl.store(row_scalars + rows * 4, query_norm, mask=valid)
    # 0 but for rounding, which capsules of a large mean would magnify
    tl.store(query_sums + rows, tl.sum(q.to(tl.float32), 1), mask=valid)
    if z is not None:
        places = rows + rows // sample_rows * sample_rows
        store_tile(probes, places * Du, valid, features, Du, q)
        last_z = load_tile(z, rows * Du, valid, features, Du)
        store_tile(probes, (places + sample_rows) * Du, valid, features, Du, last_z)


@triton.jit
def score(
    dots: tensor, old_logits: tensor, mask: tensor, statistics: tensor, query_sum: tensor,
    sample: tensor, rows: tensor, valid: tensor, i: tensor, sample_rows: tensor, N: tensor,
    HAS_Z: constexpr,
) -> tuple[tensor, ...]:
    """Which capsules are present, pearson(u, q), u . z, and b += tanh(pearson) (u . z)."""
    present = is_present(mask, sample, i, N)
    mean, inverse_norm = load_statistics(statistics, sample, i, N, present)
    places = rows + sample * sample_rows if HAS_Z else rows
    u_dot_q = load_tile(dots, places * N, valid, i, N)
    pearson = (u_dot_q - query_sum[:, None] * mean[None, :]) * inverse_norm[None, :]
    u_dot_z, b = tl.zeros_like(pearson), tl.zeros_like(pearson)
    if HAS_Z:
        u_dot_z = load_tile(dots, (places + sample_rows) * N, valid, i, N)
        b = tanh_of_correlation(pearson) * u_dot_z
    if old_logits is not None:
        b += load_tile(old_logits, rows * padded(N), valid, i, padded(N))
    return present, pearson, u_dot_z, b


@triton.jit(do_not_specialize=["T", "N"])
def couple(
    dots: tensor, old_logits: tensor, mask: tensor, statistics: tensor, query_sums: tensor,
    pearson: tensor, agreement: tensor, logits: tensor, row_scalars: tensor, weights: tensor,
    T: tensor, N: tensor, J: tensor, alpha_power: tensor, beta_power: tensor,
    HAS_Z: constexpr, ROWS: constexpr, CAPSULES: constexpr, GROUP: constexpr,
) -> None:
    """w = alpha c + beta rho. Of pearson, agreement and logits it keeps those that are given."""
    sample, rows, valid = my_rows(T, J, ROWS, GROUP)
    scores, query_sum = rows * padded(N), tl.load(query_sums + rows, mask=valid, other=0.0)
    b_max, b_sum = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    counts = tl.zeros((CAPSULES,), tl.float32)
    for first in range(0, N, CAPSULES):
        present, _, _, b = score(
            dots, old_logits, mask, statistics, query_sum, sample, rows, valid,
            first + tl.arange(0, CAPSULES), T * J, N, HAS_Z,
        )
        counts += present.to(tl.float32)
        if not GROUP:
            b = tl.where(present[None, :], b, float("-inf"))
            new_max = tl.maximum(b_max, tl.max(b, 1))
            b_sum = b_sum * tl.exp(b_max - new_max) + tl.sum(tl.exp(b - new_max[:, None]), 1)
            b_max = new_max
    n = tl.sum(counts, 0) + tl.zeros((ROWS,), tl.float32)
    tl.store(row_scalars + rows * 4 + 1, b_max, mask=valid)
    tl.store(row_scalars + rows * 4 + 2, b_sum, mask=valid)
    tl.store(row_scalars + rows * 4 + 3, n, mask=valid)

    alpha, beta = negative_power(n, alpha_power)[:, None], negative_power(n, beta_power)[:, None]
    for first in range(0, N, CAPSULES):
        i = first + tl.arange(0, CAPSULES)
        is_there, correlation, u_dot_z, new_b = score(
            dots, old_logits, mask, statistics, query_sum, sample, rows, valid, i, T * J, N, HAS_Z
        )
        c = coupling(new_b, valid, is_there, b_max, b_sum, GROUP)
        w = alpha * c + beta * tanh_of_correlation(correlation)
        store_tile(weights, scores, valid, i, padded(N), w)
        if pearson is not None:
            store_tile(pearson, scores, valid, i, padded(N), correlation)
            store_tile(agreement, scores, valid, i, padded(N), u_dot_z)
        if logits is not None:
            store_tile(logits, scores, valid, i, padded(N), new_b)


@triton.jit(do_not_specialize=["T", "N"])
def couple_backward(
    d_weights: tensor, d_next_logits: tensor, mask: tensor, statistics: tensor, pearson: tensor,
    agreement: tensor, logits: tensor, row_scalars: tensor,
    d_logits: tensor, weights: tensor, d_scores: tensor, d_agreement: tensor,
    T: tensor, N: tensor, J: tensor, alpha_power: tensor, beta_power: tensor,
    ROWS: constexpr, CAPSULES: constexpr, GROUP: constexpr,
) -> None:
    """Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).

    In the first iteration, whose logits are constant, d_agreement is None.
    """
    sample, rows, valid = my_rows(T, J, ROWS, GROUP)
    padded_n = padded(N)
    scores = rows * padded_n
    b_max = tl.load(row_scalars + rows * 4 + 1, mask=valid, other=0.0)
    b_sum = tl.load(row_scalars + rows * 4 + 2, mask=valid, other=0.0)
    n = tl.load(row_scalars + rows * 4 + 3, mask=valid, other=0.0)[:, None]
    alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)

    mean_d_w = tl.zeros((ROWS,), tl.float32)  # under c, which a softmax over inputs needs first
    if d_agreement is not None and not GROUP:
        for first in range(0, N, CAPSULES):
            k = first + tl.arange(0, CAPSULES)
            b = load_tile(logits, scores, valid, k, padded_n)
            c_k = coupling(b, valid, is_present(mask, sample, k, N), b_max, b_sum, GROUP)
            mean_d_w += tl.sum(c_k * load_tile(d_weights, rows * N, valid, k, N), 1)

    for first in range(0, N, CAPSULES):
        i = first + tl.arange(0, CAPSULES)
        present = is_present(mask, sample, i, N)
        stored_b = load_tile(logits, scores, valid, i, padded_n)
        c = coupling(stored_b, valid, present, b_max, b_sum, GROUP)
        rho = tanh_of_correlation(load_tile(pearson, scores, valid, i, padded_n))
        d_w = load_tile(d_weights, rows * N, valid, i, N)
        d_rho = beta * d_w
        if d_agreement is not None:
            d_b = alpha * c * (d_w - (over_outputs(c * d_w, GROUP) if GROUP else mean_d_w[:, None]))
            if d_next_logits is not None:
                d_b += load_tile(d_next_logits, scores, valid, i, padded_n)
            if d_logits is not None:
                store_tile(d_logits, scores, valid, i, padded_n, d_b)
            d_rho += d_b * load_tile(agreement, scores, valid, i, padded_n)
            store_tile(d_agreement, scores, valid, i, padded_n, d_b * rho)
        inverse_norm = load_statistics(statistics, sample, i, N, present)[1]
        d_score = d_rho * (1 - rho * rho) * inverse_norm[None, :]
        store_tile(d_scores, scores, valid, i, padded_n, d_score)
        store_tile(weights, scores, valid, i, padded_n, alpha * c + beta * rho)


@triton.jit(do_not_specialize=["count"])
def standardize_backward(
    d_unit: tensor, query: tensor, row_scalars: tensor, d_query: tensor, count: tensor, Du: tensor,
    ROWS: constexpr, WIDTH: constexpr,
) -> None:
    """Through q = (x - mean(x)) / |x - mean(x)|."""
    rows, features = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    valid = rows < count
    d_q = load_tile(d_unit, rows * Du, valid, features, Du)
    q = load_tile(query, rows * Du, valid, features, Du).to(tl.float32)
    d_q -= tl.sum(d_q, 1)[:, None] / Du
    d_q -= q * tl.sum(d_q * q, 1)[:, None]
    query_norm = tl.load(row_scalars + rows * 4, mask=valid, other=0.0)
    store_tile(d_query, rows * Du, valid, features, Du, d_q * query_norm[:, None])


class Launcher(TritonLoop):
    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        (B, T, N, J, _, _, _), kept = self.sizes, self.tape
        self.pearson, self.agreement = self.slots(kept.pearson), self.slots(kept.agreement)
        # Without a tape, only the logits that a later iteration adds to are kept.
        self.logits = self.slots(kept.logits) if tape else self.slots(kept.logits, 1, but_last=1)
        self.U = zero_absent(call.capsules, call.mask)
        self.row_grid = (ceil_div(B * T * J, TILE_ROWS),)
        tile_rows = max(TILE_ROWS, self.group)
        self.grid = (B * ceil_div(T * (self.group or J), tile_rows),)
        self.arguments = T, N, J, call.alpha_power, call.beta_power
        self.options = dict(ROWS=tile_rows, CAPSULES=TILE_CAPSULES, GROUP=self.group, **UNFUSED)

    def scratch(self) -> Any:
        (B, T, N, J, _, _, _), tape = self.sizes, super().scratch()
        slots = min(max(self.call.iterations - 2, 0), 2)
        logits = tape.logits.new_empty(slots, B * T, J, round_up(N, SCORE_PADDING))
        return tape._replace(logits=logits)

    def attend(self, r: int, raw_query: Tensor) -> None:
        B, T, N, J, _, Du, _ = self.sizes
        probes = raw_query.new_empty(B, 2 * T * J, Du) if r else self.by_sample(self.query[r])
        query_sums = self.statistics.new_empty(B * T * J)
        standardize_query[self.row_grid](
            raw_query, self.z[r - 1], self.query[r], self.row_scalars[r], query_sums, probes,
            B * T * J, T * J, Du, self.call.eps, TILE_ROWS, self.width, **UNFUSED,
        )
        w = self.U.new_empty(B, T * J, round_up(N, SCORE_PADDING))
        couple[self.grid](
            bmm_fp32(probes, self.U.mT), self.logits[r - 1] if r > 1 else None, self.mask,
            self.statistics, query_sums, self.pearson[r], self.agreement[r], self.logits[r],
            self.row_scalars[r], w, *self.arguments, HAS_Z=r > 0, **self.options,
        )
        torch.bmm(w[..., :N], self.U, out=self.by_sample(self.pooled[r]))

    def attend_backward(self, r: int, d: list[Factors], d_next_b: Tensor | None) -> Tensor | None:
        (B, T, N, J, _, Du, _), now = self.sizes, d[r]
        d_logits = torch.empty_like(self.logits[r]) if r > 1 else None
        couple_backward[self.grid](
            bmm_fp32(self.by_sample(now.d_pooled), self.U.mT), d_next_b, self.mask,
            self.statistics, self.pearson[r], self.agreement[r], self.logits[r],
            self.row_scalars[r], d_logits, now.weights, now.d_scores, now.d_agreement,
            *self.arguments, **self.options,
        )
        if r:
            d_z = self.by_sample(d[r - 1].d_z)
            torch.bmm(self.by_sample(now.d_agreement)[..., :N], self.U, out=d_z)
        standardize_backward[self.row_grid](
            bmm_fp32(self.by_sample(now.d_scores)[..., :N], self.U), self.query[r],
            self.row_scalars[r], now.d_query, B * T * J, Du, TILE_ROWS, self.width, **UNFUSED,
        )
        return d_logits
