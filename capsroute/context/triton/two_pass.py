"""`attend` in two passes over the capsules, one for the scores and one for the weighted sum.

Upper-case arguments are fixed at compilation: ROWS (token, j) pairs make a tile; scores are taken
for SCORED capsules and CHUNK features at a time, and sums over SUMMED capsules and COLUMNS
features. WIDTH holds all features. GROUP is 0 for a softmax over inputs. UNIT divides the
width and the strides.

Few tiles over many capsules would leave the card idle, so then each program takes one split of the
capsules. The softmax needs every split's scores, so the kernel is launched once for each half.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.context.call import Call
from capsroute.context.tape import Factors, new_tape, rows_of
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
from capsroute.runtime.launch import FUSED
from capsroute.runtime.tensors import ceil_div
from capsroute.runtime.tiles import (
    LOWEST,
    MOST_SPLITS,
    add_product,
    aligned,
    is_present,
    load_tile,
    my_split,
    rounded,
    store_tile,
)

TILE_ROWS = 16
PROGRAMS_FOR_OCCUPANCY = 256  # About two for each multiprocessor of the largest cards.
SPLIT_FROM = 1_024  # Over fewer capsules, the added launches cost more than splits save.
SPLIT_STEP = constexpr(256)  # A multiple of every tile of capsules.

# fmt: off


@triton.jit
def store_partial(
    whole: tensor, partials: tensor, rows: tensor, valid: tensor, columns: tensor, width: tensor,
    values: tensor,
) -> None:
    """A sum over this program's split. Of several, `partials` is [rows, splits, width]."""
    if tl.num_programs(1) == 1:
        store_tile(whole, rows * width, valid, columns, width, values)
    else:
        starts = (rows * tl.num_programs(1) + tl.program_id(1)) * width
        store_tile(partials, starts, valid, columns, width, values)


@triton.jit(do_not_specialize=["T", "N", "first_half", "second_half"])
def route(
    U: tensor, mask: tensor, statistics: tensor, raw_query: tensor, z: tensor, old_logits: tensor,
    query: tensor, pearson: tensor, agreement: tensor, logits: tensor, row_scalars: tensor,
    pooled: tensor, split_scalars: tensor, pooled_partials: tensor,
    sample_stride: tensor, capsule_stride: tensor, T: tensor, N: tensor, J: tensor, Du: tensor,
    alpha_power: tensor, beta_power: tensor, eps: tensor, first_half: tensor, second_half: tensor,
    ROWS: constexpr, SCORED: constexpr, CHUNK: constexpr, SUMMED: constexpr, COLUMNS: constexpr,
    WIDTH: constexpr, GROUP: constexpr, UNIT: constexpr, PRECISION: constexpr,
) -> None:
    """Correlation, softmax and aggregation. In the first iteration z and old_logits are None."""
    sample, rows, valid = my_rows(T, J, ROWS, GROUP)
    begin, end = my_split(N, SPLIT_STEP)
    splits, padded_n = tl.num_programs(1), padded(N)
    U += sample * aligned(sample_stride, UNIT)
    capsule_stride, Du = aligned(capsule_stride, UNIT), aligned(Du, UNIT)
    vectors, scores = rows * Du, rows * padded_n
    b_max = tl.full((ROWS,), LOWEST, tl.float32)
    b_sum, n = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)

    if first_half:
        # q = W_m m + query_bias, centered and of unit length. Every split stores the same.
        features = tl.arange(0, WIDTH)
        x = load_tile(raw_query, vectors, valid, features, Du).to(tl.float32)
        centered, _, query_norm = standardize(x, features, Du, eps)
        q = rounded(centered * query_norm[:, None], query.dtype.element_ty)
        query_sum = tl.sum(q.to(tl.float32), 1)  # 0 but for rounding, which a large mean magnifies
        store_tile(query, vectors, valid, features, Du, q)
        tl.store(row_scalars + rows * 4, query_norm, mask=valid)
        tl.debug_barrier()

        # rho = tanh(pearson(u, q)), b += rho (u . z), and the softmax's running max and sum.
        counts = tl.zeros((SCORED,), tl.float32)
        for first in range(begin, end, SCORED):
            i = tl.multiple_of(first, SCORED) + tl.arange(0, SCORED)
            present = is_present(mask, sample, i, N)
            u_dot_q = tl.zeros((ROWS, SCORED), tl.float32)
            u_dot_z = tl.zeros((ROWS, SCORED), tl.float32)
            for start in range(0, Du, CHUNK):
                chunk = start + tl.arange(0, CHUNK)
                u = tl.trans(load_tile(U, i.to(tl.int64) * capsule_stride, present, chunk, Du))
                q_chunk = load_tile(query, vectors, valid, chunk, Du)
                u_dot_q = add_product(u_dot_q, q_chunk, u, PRECISION)
                if z is not None:
                    z_chunk = load_tile(z, vectors, valid, chunk, Du)
                    u_dot_z = add_product(u_dot_z, z_chunk, u, PRECISION)
            mean, inverse_norm = load_statistics(statistics, sample, i, N, present)
            correlation = (u_dot_q - query_sum[:, None] * mean[None, :]) * inverse_norm[None, :]
            b = tanh_of_correlation(correlation) * u_dot_z
            if old_logits is not None:
                b += load_tile(old_logits, scores, valid, i, padded_n)
            store_tile(pearson, scores, valid, i, padded_n, correlation)
            store_tile(agreement, scores, valid, i, padded_n, u_dot_z)
            store_tile(logits, scores, valid, i, padded_n, b)
            counts += present.to(tl.float32)
            if not GROUP:
                b = tl.where(present[None, :], b, float("-inf"))
                new_max = tl.maximum(b_max, tl.max(b, 1))
                b_sum = b_sum * tl.exp(b_max - new_max) + tl.sum(tl.exp(b - new_max[:, None]), 1)
                b_max = new_max
        n += tl.sum(counts, 0)
        if splits > 1:
            mine = split_scalars + rows * 3 * splits + tl.program_id(1)
            tl.store(mine, b_max, mask=valid)
            tl.store(mine + splits, b_sum, mask=valid)
            tl.store(mine + 2 * splits, n, mask=valid)
        tl.debug_barrier()

    if second_half:
        if splits > 1:
            each, starts = tl.arange(0, MOST_SPLITS), rows * 3 * splits
            maxes = load_tile(split_scalars, starts, valid, each, splits)
            maxes = tl.where(each[None, :] < splits, maxes, LOWEST)
            b_sums = load_tile(split_scalars, starts + splits, valid, each, splits)
            b_max = tl.max(maxes, 1)
            b_sum = tl.sum(b_sums * tl.exp(maxes - b_max[:, None]), 1)
            n = tl.sum(load_tile(split_scalars, starts + 2 * splits, valid, each, splits), 1)
        tl.store(row_scalars + rows * 4 + 1, b_max, mask=valid)
        tl.store(row_scalars + rows * 4 + 2, b_sum, mask=valid)
        tl.store(row_scalars + rows * 4 + 3, n, mask=valid)

        # s = sum_i (alpha c_i + beta rho_i) u_i
        alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)
        for column in range(0, Du, COLUMNS):
            columns, s = column + tl.arange(0, COLUMNS), tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(begin, end, SUMMED):
                k = tl.multiple_of(first, SUMMED) + tl.arange(0, SUMMED)
                is_there = is_present(mask, sample, k, N)
                stored_b = load_tile(logits, scores, valid, k, padded_n)
                c = coupling(stored_b, valid, is_there, b_max, b_sum, GROUP)
                rho = tanh_of_correlation(load_tile(pearson, scores, valid, k, padded_n))
                capsules = load_tile(U, k.to(tl.int64) * capsule_stride, is_there, columns, Du)
                s = add_product(s, alpha[:, None] * c + beta[:, None] * rho, capsules, PRECISION)
            store_partial(pooled, pooled_partials, rows, valid, columns, Du, s)


@triton.jit(do_not_specialize=["T", "N", "first_half", "second_half"])
def route_backward(
    U: tensor, mask: tensor, statistics: tensor, query: tensor, pearson: tensor, agreement: tensor,
    logits: tensor, row_scalars: tensor, d_pooled: tensor, d_next_logits: tensor,
    d_weights: tensor, d_logits: tensor, weights: tensor, d_scores: tensor, d_agreement: tensor,
    d_query: tensor, d_z: tensor, split_means: tensor, d_query_partials: tensor,
    d_z_partials: tensor, sample_stride: tensor, capsule_stride: tensor, T: tensor, N: tensor,
    J: tensor, Du: tensor,
    alpha_power: tensor, beta_power: tensor, first_half: tensor, second_half: tensor,
    ROWS: constexpr, SCORED: constexpr, CHUNK: constexpr, SUMMED: constexpr, COLUMNS: constexpr,
    GROUP: constexpr, UNIT: constexpr, PRECISION: constexpr,
) -> None:
    """Through aggregation, softmax and correlation.

    In the first iteration, whose logits are constant, d_logits, d_agreement and d_z are None.
    In the last, d_next_logits is.
    """
    sample, rows, valid = my_rows(T, J, ROWS, GROUP)
    begin, end = my_split(N, SPLIT_STEP)
    splits, padded_n = tl.num_programs(1), padded(N)
    U += sample * aligned(sample_stride, UNIT)
    capsule_stride, Du = aligned(capsule_stride, UNIT), aligned(Du, UNIT)
    vectors, scores = rows * Du, rows * padded_n
    query_norm = tl.load(row_scalars + rows * 4, mask=valid, other=0.0)
    b_max = tl.load(row_scalars + rows * 4 + 1, mask=valid, other=0.0)
    b_sum = tl.load(row_scalars + rows * 4 + 2, mask=valid, other=0.0)
    n = tl.load(row_scalars + rows * 4 + 3, mask=valid, other=0.0)[:, None]
    alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)
    mean_d_w = tl.zeros((ROWS,), tl.float32)

    # d_w = U d_s, and its mean under c, which a softmax over inputs needs before it can begin.
    if first_half:
        for first in range(begin, end, SCORED):
            i = tl.multiple_of(first, SCORED) + tl.arange(0, SCORED)
            present = is_present(mask, sample, i, N)
            u_dot_d_s = tl.zeros((ROWS, SCORED), tl.float32)
            for start in range(0, Du, CHUNK):
                chunk = start + tl.arange(0, CHUNK)
                u = tl.trans(load_tile(U, i.to(tl.int64) * capsule_stride, present, chunk, Du))
                d_s = load_tile(d_pooled, vectors, valid, chunk, Du)
                u_dot_d_s = add_product(u_dot_d_s, d_s, u, PRECISION)
            store_tile(d_weights, scores, valid, i, padded_n, u_dot_d_s)
            if d_z is not None and not GROUP:
                b = load_tile(logits, scores, valid, i, padded_n)
                mean_d_w += tl.sum(coupling(b, valid, present, b_max, b_sum, GROUP) * u_dot_d_s, 1)
        if splits > 1:
            tl.store(split_means + rows * splits + tl.program_id(1), mean_d_w, mask=valid)
        tl.debug_barrier()

    if second_half:
        if splits > 1:
            each = tl.arange(0, MOST_SPLITS)
            mean_d_w = tl.sum(load_tile(split_means, rows * splits, valid, each, splits), 1)

        # Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).
        # As d_q = d_score U, its mean and its part along q follow from the scores.
        mean_d_q, along_q = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for first in range(begin, end, SCORED):
            k = tl.multiple_of(first, SCORED) + tl.arange(0, SCORED)
            is_there = is_present(mask, sample, k, N)
            stored_b = load_tile(logits, scores, valid, k, padded_n)
            c = coupling(stored_b, valid, is_there, b_max, b_sum, GROUP)
            correlation = load_tile(pearson, scores, valid, k, padded_n)
            rho = tanh_of_correlation(correlation)
            d_w = load_tile(d_weights, scores, valid, k, padded_n)
            mean, inverse_norm = load_statistics(statistics, sample, k, N, is_there)
            d_rho = beta * d_w
            if d_z is not None:
                expected = over_outputs(c * d_w, GROUP) if GROUP else mean_d_w[:, None]
                d_b = alpha * c * (d_w - expected)
                if d_next_logits is not None:
                    d_b += load_tile(d_next_logits, scores, valid, k, padded_n)
                d_rho += d_b * load_tile(agreement, scores, valid, k, padded_n)
                store_tile(d_logits, scores, valid, k, padded_n, d_b)
                store_tile(d_agreement, scores, valid, k, padded_n, d_b * rho)
            d_pearson = d_rho * (1 - rho * rho)
            d_score = rounded(d_pearson * inverse_norm[None, :], d_scores.dtype.element_ty)
            store_tile(weights, scores, valid, k, padded_n, alpha * c + beta * rho)
            store_tile(d_scores, scores, valid, k, padded_n, d_score)
            mean_d_q += tl.sum(d_score.to(tl.float32) * mean[None, :], 1)
            along_q += tl.sum(d_pearson * correlation, 1)
        tl.debug_barrier()

        # Through u . q and u . z, and q = (x - mean(x)) / |x - mean(x)|.
        for column in range(0, Du, COLUMNS):
            columns = column + tl.arange(0, COLUMNS)
            d_q = tl.zeros((ROWS, COLUMNS), tl.float32)
            d_probe = tl.zeros((ROWS, COLUMNS), tl.float32)
            for first in range(begin, end, SUMMED):
                some = tl.multiple_of(first, SUMMED) + tl.arange(0, SUMMED)
                are_there = is_present(mask, sample, some, N)
                capsules = load_tile(U, some.to(tl.int64) * capsule_stride, are_there, columns, Du)
                d_dots = load_tile(d_scores, scores, valid, some, padded_n)
                d_q = add_product(d_q, d_dots, capsules, PRECISION)
                if d_z is not None:
                    d_dots = load_tile(d_agreement, scores, valid, some, padded_n)
                    d_probe = add_product(d_probe, d_dots, capsules, PRECISION)
            if d_z is not None:
                store_partial(d_z, d_z_partials, rows, valid, columns, Du, d_probe)
            q = load_tile(query, vectors, valid, columns, Du).to(tl.float32)
            d_x = (d_q - mean_d_q[:, None] - q * along_q[:, None]) * query_norm[:, None]
            store_partial(d_query, d_query_partials, rows, valid, columns, Du, d_x)


class Launcher(TritonLoop):
    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        (B, T, N, J, _, Du, _), kept = self.sizes, self.tape
        self.scores = [self.slots(part) for part in (kept.pearson, kept.agreement, kept.logits)]
        self.arguments = *self.strides, T, N, J, Du, call.alpha_power, call.beta_power
        # The best compromise over the benchmark's shapes on an H100, within 99 KB of shared memory.
        self.options = dict(
            ROWS=TILE_ROWS, SCORED=128 if self.is_half else 64, CHUNK=self.chunk, SUMMED=32,
            COLUMNS=min(self.width, 128), GROUP=self.group, UNIT=self.unit,
            PRECISION=self.precision, num_warps=4, num_stages=3 if self.is_half else 2, **FUSED,
        )

        row_tiles, self.splits = B * ceil_div(T * (self.group or J), TILE_ROWS), 1
        wanted = min(PROGRAMS_FOR_OCCUPANCY // row_tiles, MOST_SPLITS.value)
        if wanted > 1 and N >= SPLIT_FROM:
            steps = ceil_div(N, SPLIT_STEP.value)
            self.splits = ceil_div(steps, ceil_div(steps, wanted))
        self.grid = row_tiles, self.splits
        self.halves = [(1, 0), (0, 1)] if self.splits > 1 else [(1, 1)]
        self.shared_rows = B * T * J if self.splits > 1 else 0
        self.split_scalars = self.statistics.new_empty(self.shared_rows, 3, self.splits)
        self.partials = self.new_partials()

    def scratch(self) -> Any:
        return new_tape(self.call, slots=min(self.call.iterations, 2))

    def new_partials(self) -> Tensor:
        return self.statistics.new_empty(self.shared_rows, self.splits, self.sizes.Du)

    def add_up(self, whole: Tensor | None, partials: Tensor) -> None:
        if self.splits > 1 and whole is not None:
            rows_of(whole).copy_(partials.sum(1))

    def attend(self, r: int, raw_query: Tensor) -> None:
        pearson, agreement, logits = self.scores
        for halves in self.halves:
            route[self.grid](
                *self.capsules, raw_query, self.z[r - 1], logits[r - 1],
                self.query[r], pearson[r], agreement[r], logits[r], self.row_scalars[r],
                self.pooled[r], self.split_scalars, self.partials,
                *self.arguments, self.call.eps, *halves, WIDTH=self.width, **self.options,
            )
        self.add_up(self.pooled[r], self.partials)

    @cached_property
    def d_z_partials(self) -> Tensor:
        return self.new_partials()

    def attend_backward(self, r: int, d: list[Factors], d_next_b: Tensor | None) -> Tensor | None:
        scores = [part[r] for part in self.scores]
        d_weights = torch.empty_like(scores[0])
        d_logits = torch.empty_like(d_weights) if r else None
        for halves in self.halves:
            route_backward[self.grid](
                *self.capsules, self.query[r], *scores, self.row_scalars[r], d[r].d_pooled,
                d_next_b, d_weights, d_logits,
                d[r].weights, d[r].d_scores, d[r].d_agreement,
                d[r].d_query, d[r - 1].d_z, self.split_scalars, self.partials, self.d_z_partials,
                *self.arguments, *halves, **self.options,
            )
        self.add_up(d[r].d_query, self.partials)
        self.add_up(d[r - 1].d_z, self.d_z_partials)
        return d_logits
