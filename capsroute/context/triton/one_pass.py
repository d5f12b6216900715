"""`attend` in one pass over the capsules, with a running softmax, and one more pass backward.

Scores are [CAPSULES, ROWS]: the capsules lie along each product's long axis, so that 8 or 16 rows
use Hopper's wgmma unpadded. A row's q and z are neighbouring columns, which one thread holds.
Backward recomputes the scores. WIDTH holds all features, and GROUP is 0 for a softmax over inputs.
sample_stride counts capsules, so that the compiler sees that every row is aligned as Du is.

Few tiles would leave the card idle, so then each program takes one split of the capsules.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsroute.context.call import Call
from capsroute.context.tape import Factors, LightTape, new_light_tape
from capsroute.context.triton.scores import (
    load_statistics,
    my_rows,
    negative_power,
    padded,
    standardize,
    tanh_of_correlation,
)
from capsroute.context.triton.update import TritonLoop
from capsroute.context.triton.weight_gradients import weight_gradients
from capsroute.runtime.launch import UNFUSED, card_of
from capsroute.runtime.tensors import ceil_div
from capsroute.runtime.tiles import LOWEST, add_product, load_tile, my_split, rounded, store_tile

MOST_SPLITS = constexpr(64)
SPLIT_FROM = 256  # capsules
MANY_ROWS = 64  # of one sample. From there on, tiles are taller and the library takes the weights.
COMBINED_COLUMNS = 32

# fmt: off


@triton.jit
def interleave(a: tensor, b: tensor) -> tensor:
    """[n, ROWS] twice, as [n, 2 ROWS]."""
    return tl.reshape(tl.join(a, b), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def deinterleave(x: tensor) -> tuple[tensor, tensor]:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def as_columns(a: tensor, b: tensor) -> tensor:
    """[ROWS, WIDTH] twice, as the right factor [WIDTH, 2 ROWS]."""
    both = tl.permute(tl.join(a, b), (0, 2, 1))
    return tl.trans(tl.reshape(both, (2 * a.shape[0], a.shape[1])))


@triton.jit
def times(a: tensor, b: tensor) -> tensor:
    return add_product(tl.zeros((a.shape[0], b.shape[1]), tl.float32), a, b)


@triton.jit
def load_capsules(
    U: tensor, mask: tensor, statistics: tensor, sample: tensor, first: tensor, N: tensor,
    Du: constexpr, CAPSULES: constexpr, WIDTH: constexpr,
) -> tuple[tensor, ...]:
    """The tile that U points to, which of it is present, and its means and inverse norms."""
    offsets = tl.arange(0, CAPSULES)  # Constant offsets from a moving base take few registers.
    exists = offsets < N - first
    present = exists
    if mask is not None:
        present = exists & (tl.load(mask + sample * N + first + offsets, exists, 0) != 0)
    u = load_tile(U, offsets * Du, present, tl.arange(0, WIDTH), Du)
    mean, inverse_norm = load_statistics(statistics, sample, first + offsets, N, exists)
    return u, present, tl.where(present, mean, 0.0), tl.where(present, inverse_norm, 0.0)


@triton.jit
def load_transposed(
    matrix: tensor, starts: tensor, valid: tensor, columns: tensor, width: tensor
) -> tensor:
    inside = (columns < width)[:, None] & valid[None, :]
    return tl.load(matrix + starts[None, :] + columns[:, None], mask=inside, other=0.0)


@triton.jit
def store_transposed(
    matrix: tensor, starts: tensor, valid: tensor, columns: tensor, width: tensor, values: tensor
) -> None:
    if matrix is not None:
        inside = (columns < width)[:, None] & valid[None, :]
        values = rounded(values, matrix.dtype.element_ty)
        tl.store(matrix + starts[None, :] + columns[:, None], values, mask=inside)


@triton.jit
def over_outputs(x: tensor, GROUP: constexpr, MAXIMUM: constexpr = False) -> tensor:
    """The sum, or the maximum, over each token's GROUP columns, given to each of them."""
    grouped = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP, GROUP))
    if MAXIMUM:  # noqa: SIM108
        reduced = tl.max(grouped, 2, keep_dims=True)
    else:
        reduced = tl.sum(grouped, 2, keep_dims=True)
    return tl.reshape(tl.broadcast_to(reduced, grouped.shape), x.shape)


@triton.jit
def softmax_over_outputs(b: tensor, GROUP: constexpr) -> tensor:
    powers = tl.exp(b - tl.maximum(over_outputs(b, GROUP, True), LOWEST))
    return powers / tl.maximum(over_outputs(powers, GROUP), 1.0)


@triton.jit(do_not_specialize=["sample_stride", "T", "N"])
def attend(
    U: tensor, mask: tensor, statistics: tensor, raw_query: tensor, z: tensor, old_logits: tensor,
    query: tensor, logits: tensor, row_scalars: tensor, pooled: tensor, attended: tensor,
    split_scalars: tensor, partials: tensor,
    sample_stride: tensor, T: tensor, N: tensor, J: tensor, alpha_power: tensor,
    beta_power: tensor, eps: tensor,
    Du: constexpr, ROWS: constexpr, CAPSULES: constexpr, WIDTH: constexpr, GROUP: constexpr,
) -> None:
    """s = alpha sum_i c_i u_i + beta sum_i rho_i u_i. With splits, `combine` finishes it."""
    sample, rows, valid = my_rows(T, J, ROWS, GROUP)
    begin, end = my_split(N, CAPSULES)
    U += (sample * sample_stride + begin) * Du
    dtype: constexpr = U.dtype.element_ty
    features, padded_n = tl.arange(0, WIDTH), padded(N)
    vectors, scores, is_first_split = rows * Du, rows * padded_n, tl.program_id(1) == 0

    # q = W_m m + query_bias, centered and of unit length.
    x = load_tile(raw_query, vectors, valid, features, Du).to(tl.float32)
    centered, _, query_norm = standardize(x, features, Du, eps)
    q = rounded(centered * query_norm[:, None], dtype)
    query_sum = tl.sum(q.to(tl.float32), 1)  # 0 but for rounding, which a large mean magnifies
    store_tile(query, vectors, valid & is_first_split, features, Du, q)
    tl.store(row_scalars + rows * 4, query_norm, mask=valid & is_first_split)
    if z is None:  # noqa: SIM108
        probes = tl.trans(q)
    else:
        probes = as_columns(q, load_tile(z, vectors, valid, features, Du))

    b_max = tl.full((ROWS,), 0.0 if z is None else LOWEST, tl.float32)
    b_sums, counts = tl.zeros((CAPSULES, ROWS), tl.float32), tl.zeros((CAPSULES,), tl.float32)
    sums = tl.zeros((WIDTH, 2 * ROWS), tl.float32)
    for first in range(begin, end, CAPSULES):
        i = tl.multiple_of(first, CAPSULES) + tl.arange(0, CAPSULES)
        u, present, mean, inverse_norm = load_capsules(
            U, mask, statistics, sample, first, N, Du, CAPSULES, WIDTH
        )
        U += CAPSULES * Du

        # rho = tanh(pearson(u, q)) and b += rho (u . z)
        if z is None:
            u_dot_q = times(u, probes)
        else:
            u_dot_q, u_dot_z = deinterleave(times(u, probes))
        pearson = (u_dot_q - mean[:, None] * query_sum[None, :]) * inverse_norm[:, None]
        rho = tanh_of_correlation(pearson)
        b = tl.zeros_like(rho) if z is None else rho * u_dot_z
        if old_logits is not None:
            b += load_transposed(old_logits, scores, valid, i, padded_n)
        store_transposed(logits, scores, valid, i, padded_n, b)

        # e is c, but for the sum that a softmax over inputs has yet to be divided by.
        takes_part = present[:, None] & valid[None, :]
        b = tl.where(takes_part, b, float("-inf"))
        if GROUP:
            e = softmax_over_outputs(b, GROUP)
        elif z is None:
            e = takes_part.to(tl.float32)
        else:
            new_max = tl.maximum(b_max, tl.max(b, 0))
            e, shrink = tl.exp(b - new_max[None, :]), tl.exp(b_max - new_max)[None, :]
            b_max = new_max
            b_sums *= shrink
            sums *= interleave(shrink, tl.full((1, ROWS), 1.0, tl.float32))
        e = rounded(e, dtype)
        b_sums += e.to(tl.float32)  # As rounded, so that c sums to 1 and a large mean cancels.
        counts += present.to(tl.float32)
        sums = add_product(sums, tl.trans(u), interleave(e, rounded(rho, dtype)))

    by_c, by_rho = deinterleave(sums)
    b_sum, n = tl.sum(b_sums, 0), tl.sum(counts, 0) + tl.zeros((ROWS,), tl.float32)
    if partials is None:
        if not GROUP:
            by_c *= (1 / tl.maximum(b_sum, 1.0))[None, :]
        alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)
        s = alpha[None, :] * by_c + beta[None, :] * by_rho
        store_transposed(pooled, vectors, valid, features, Du, s)
        store_transposed(attended, vectors, valid, features, Du, by_c)
        scalars = row_scalars + rows * 4 + 1
    else:
        mine = rows * tl.num_programs(1) + tl.program_id(1)
        store_transposed(partials, mine * 2 * Du, valid, features, Du, by_c)
        store_transposed(partials + Du, mine * 2 * Du, valid, features, Du, by_rho)
        scalars = split_scalars + mine * 3
    tl.store(scalars, b_max, mask=valid)
    tl.store(scalars + 1, b_sum, mask=valid)
    tl.store(scalars + 2, n, mask=valid)


@triton.jit(do_not_specialize=["splits"])
def combine(
    split_scalars: tensor, partials: tensor, row_scalars: tensor, pooled: tensor, attended: tensor,
    splits: tensor, Du: tensor, alpha_power: tensor, beta_power: tensor,
    COLUMNS: constexpr, GROUP: constexpr,
) -> None:
    """Adds up one row's splits, in a fixed order."""
    row, each = tl.program_id(0).to(tl.int64), tl.arange(0, MOST_SPLITS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mine, valid = row * splits + each, each < splits
    maxes = tl.load(split_scalars + mine * 3, mask=valid, other=LOWEST)
    b_max = tl.max(maxes, 0)
    shrink = tl.exp(maxes - b_max)
    b_sum = tl.sum(tl.load(split_scalars + mine * 3 + 1, mask=valid, other=0.0) * shrink, 0)
    n = tl.sum(tl.load(split_scalars + mine * 3 + 2, mask=valid, other=0.0), 0)
    by_c = tl.sum(load_tile(partials, mine * 2 * Du, valid, columns, Du) * shrink[:, None], 0)
    by_rho = tl.sum(load_tile(partials + Du, mine * 2 * Du, valid, columns, Du), 0)
    if not GROUP:
        by_c /= tl.maximum(b_sum, 1.0)
    s = negative_power(n, alpha_power) * by_c + negative_power(n, beta_power) * by_rho
    tl.store(pooled + row * Du + columns, rounded(s, pooled.dtype.element_ty), mask=columns < Du)
    if attended is not None:
        tl.store(attended + row * Du + columns, by_c, mask=columns < Du)
    if tl.program_id(1) == 0:
        tl.store(row_scalars + row * 4 + 1, b_max)
        tl.store(row_scalars + row * 4 + 2, b_sum)
        tl.store(row_scalars + row * 4 + 3, n)


@triton.jit(
    do_not_specialize=["sample_stride", "T", "N"], do_not_specialize_on_alignment=["pulls"]
)
def attend_backward(
    U: tensor, mask: tensor, statistics: tensor, query: tensor, z: tensor, old_logits: tensor,
    row_scalars: tensor, attended: tensor, d_pooled: tensor, d_next_logits: tensor,
    d_logits: tensor, weights: tensor, d_scores: tensor, d_agreement: tensor, pulls: tensor,
    d_query: tensor, d_z: tensor,
    sample_stride: tensor, T: tensor, N: tensor, J: tensor, alpha_power: tensor,
    beta_power: tensor,
    Du: constexpr, ROWS: constexpr, CAPSULES: constexpr, WIDTH: constexpr, GROUP: constexpr,
) -> None:
    """With splits, d_query and d_z are partials in float32, [rows, splits, Du].

    weights, d_scores, d_agreement and pulls are for the capsules' gradient, if it is wanted.
    """
    sample, rows, valid = my_rows(T, J, ROWS, GROUP)
    begin, end = my_split(N, CAPSULES)
    U += (sample * sample_stride + begin) * Du
    dtype: constexpr = U.dtype.element_ty
    features, padded_n = tl.arange(0, WIDTH), padded(N)
    vectors, scores = rows * Du, rows * padded_n
    b_max = tl.load(row_scalars + rows * 4 + 1, mask=valid, other=0.0)[None, :]
    b_sum = tl.load(row_scalars + rows * 4 + 2, mask=valid, other=0.0)
    scale = 1 / tl.maximum(b_sum, 1.0)[None, :]
    n = tl.load(row_scalars + rows * 4 + 3, mask=valid, other=0.0)[None, :]
    alpha, beta = negative_power(n, alpha_power), negative_power(n, beta_power)

    q = load_tile(query, vectors, valid, features, Du)
    d_s = load_tile(d_pooled, vectors, valid, features, Du)
    query_sum = tl.sum(q.to(tl.float32), 1)
    if z is None:
        probes, sums = as_columns(q, d_s), tl.zeros((WIDTH, ROWS), tl.float32)
    else:
        probes = as_columns(q, load_tile(z, vectors, valid, features, Du))
        sums = tl.zeros((WIDTH, 2 * ROWS), tl.float32)
        if not GROUP:  # sum_i c_i (u_i . d_s) = (sum_i c_i u_i) . d_s, which needs no pass
            by_c = load_tile(attended, vectors, valid, features, Du)
            mean_d_w = tl.sum(d_s.to(tl.float32) * by_c, 1)[None, :]

    for first in range(begin, end, CAPSULES):
        i = tl.multiple_of(first, CAPSULES) + tl.arange(0, CAPSULES)
        u, present, mean, inverse_norm = load_capsules(
            U, mask, statistics, sample, first, N, Du, CAPSULES, WIDTH
        )
        U += CAPSULES * Du

        # Forward once more, and d_w = u . d_s.
        if z is None:
            u_dot_q, d_w = deinterleave(times(u, probes))
        else:
            u_dot_q, u_dot_z = deinterleave(times(u, probes))
            d_w = times(u, tl.trans(d_s))
        pearson = (u_dot_q - mean[:, None] * query_sum[None, :]) * inverse_norm[:, None]
        rho = tanh_of_correlation(pearson)
        b = tl.zeros_like(rho) if z is None else rho * u_dot_z
        if old_logits is not None:
            b += load_transposed(old_logits, scores, valid, i, padded_n)
        b = tl.where(present[:, None] & valid[None, :], b, float("-inf"))
        # A recomputed b may pass its max by a rounding, which is a lot if b is huge.
        c = softmax_over_outputs(b, GROUP) if GROUP else tl.exp(tl.minimum(b - b_max, 0.0)) * scale

        # Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).
        d_rho = beta * d_w
        if z is not None:
            d_b = alpha * c * (d_w - (over_outputs(c * d_w, GROUP) if GROUP else mean_d_w))
            if d_next_logits is not None:
                d_b += load_transposed(d_next_logits, scores, valid, i, padded_n)
            store_transposed(d_logits, scores, valid, i, padded_n, d_b)
            d_rho += d_b * u_dot_z
            d_dot_z = rounded(d_b * rho, dtype)
            store_transposed(d_agreement, scores, valid, i, padded_n, d_dot_z)
        d_score = rounded(d_rho * (1 - rho * rho) * inverse_norm[:, None], dtype)
        if weights is not None:
            store_transposed(weights, scores, valid, i, padded_n, alpha * c + beta * rho)
            store_transposed(d_scores, scores, valid, i, padded_n, d_score)
            pull = tl.sum(d_score.to(tl.float32) * pearson, 1)
            tl.store(pulls + tl.program_id(0).to(tl.int64) * N + i, pull, mask=i < N)
        if z is None:
            sums = add_product(sums, tl.trans(u), d_score)
        else:
            sums = add_product(sums, tl.trans(u), interleave(d_score, d_dot_z))

    mine = (rows * tl.num_programs(1) + tl.program_id(1)) * Du
    if z is None:
        d_q = sums
    else:
        d_q, d_probe = deinterleave(sums)
        store_transposed(d_z, mine, valid, features, Du, d_probe)
    # Through q = (x - mean(x)) / |x - mean(x)|. It is linear in d_q, so splits can be added later.
    unit = load_transposed(query, vectors, valid, features, Du).to(tl.float32)
    d_q -= tl.sum(d_q, 0)[None, :] / Du
    d_q -= unit * tl.sum(d_q * unit, 0)[None, :]
    query_norm = tl.load(row_scalars + rows * 4, mask=valid, other=0.0)
    store_transposed(d_query, mine, valid, features, Du, d_q * query_norm[None, :])


class Tiles(NamedTuple):
    ROWS: int
    CAPSULES: int
    num_warps: int = 4
    num_stages: int = 2


class Launcher(TritonLoop):
    Tape = LightTape

    def __init__(self, call: Call, tape: Sequence[Tensor]) -> None:
        super().__init__(call, tape)
        (_, T, N, J, _, Du, _), self.card = self.sizes, card_of(call.capsules)
        self.attended = self.slots(self.tape.attended, first=1)
        self.logits = self.slots(self.tape.logits, first=1, but_last=1)
        self.sample_rows = T * (self.group or J)
        self.fuses_products = self.sample_rows < MANY_ROWS
        self.arguments = self.strides[0] // Du, T, N, J, call.alpha_power, call.beta_power

    def forward(self) -> Tensor:
        self.set_tiles(self.choose_tiles(is_forward=True))
        return super().forward()

    def backward(self, d_out: Tensor, with_capsules: bool) -> list[Tensor]:
        self.set_tiles(self.choose_tiles(is_forward=False))
        return super().backward(d_out, with_capsules)

    def set_tiles(self, tiles: Tiles) -> None:
        B, _, N, _, _, Du, _ = self.sizes
        self.row_tiles = ceil_div(self.sample_rows, tiles.ROWS)
        self.splits = self.count_splits(ceil_div(N, tiles.CAPSULES))
        self.grid = B * self.row_tiles, self.splits
        self.options = dict(tiles._asdict(), Du=Du, WIDTH=self.width, GROUP=self.group, **UNFUSED)

    def choose_tiles(self, is_forward: bool) -> Tiles:
        """Shared memory holds two tiles of capsules, and backward's three vectors for each row."""
        if is_forward and self.sample_rows >= MANY_ROWS and self.has_room(440):
            return Tiles(32, 64, 8)
        rows, is_roomy = 8 if self.sample_rows <= 8 else 16, self.has_room(400)
        return Tiles(rows, 64 if is_roomy and (rows > 8 or self.width <= 256) else 32)

    def has_room(self, bytes_for_each_feature: int) -> bool:
        """Blackwell's tensor cores (sm_100) take more of their operands from shared memory."""
        factor = 1.3 if self.card.major in (10, 11) else 1
        return self.card.shared_bytes >= factor * bytes_for_each_feature * self.width

    def count_splits(self, steps: int) -> int:
        """As many as give each multiprocessor two programs."""
        B, _, N, _, _, _, _ = self.sizes
        wanted = 2 * self.card.multiprocessors // (B * self.row_tiles)
        wanted = min(wanted, MOST_SPLITS.value)
        return ceil_div(steps, ceil_div(steps, wanted)) if wanted > 1 and N > SPLIT_FROM else 1

    def lay_out(self, U: Tensor) -> Tensor:
        """The kernels are compiled for the capsules' stride, which must not vary with B."""
        Du = U.shape[2]
        return U if U.stride()[1:] == (Du, 1) and U.stride(0) % Du == 0 else U.contiguous()

    def scratch(self) -> Any:
        return new_light_tape(self.call, for_backward=False)

    def new_partials(self, *shape: int) -> Tensor:
        B, T, _, J, _, _, _ = self.sizes
        return self.statistics.new_empty(*shape[:-1], B * T * J, self.splits, shape[-1])

    def attend(self, r: int, raw_query: Tensor) -> None:
        call, (B, T, _, J, _, Du, _) = self.call, self.sizes
        partials = [self.new_partials(size) if self.splits > 1 else None for size in (3, 2 * Du)]
        results = self.row_scalars[r], self.pooled[r], self.attended[r]
        attend[self.grid](
            *self.capsules, raw_query, self.z[r - 1], self.logits[r - 1], self.query[r],
            self.logits[r], *results, *partials, *self.arguments, call.eps, **self.options,
        )
        if self.splits > 1:
            combine[B * T * J, ceil_div(Du, COMBINED_COLUMNS)](
                *partials, *results, self.splits, Du, call.alpha_power, call.beta_power,
                COMBINED_COLUMNS, self.group, **UNFUSED,
            )

    def new_factors(self, with_capsules: bool) -> Factors:
        tape, (B, _, N, *_), count = self.tape, self.sizes, self.call.iterations
        slots = (count, count, count - 1) if with_capsules else (0, 0, 0)
        self.pulls = self.statistics.new_empty(slots[0], B, self.row_tiles, N)
        return Factors(
            *map(torch.empty_like, (tape.gate, tape.pooled, tape.query, tape.z)),
            *(tape.m.new_empty(n, *tape.logits.shape[1:]) for n in slots),
        )

    def attend_backward(self, r: int, d: list[Factors], d_next_b: Tensor | None) -> Tensor | None:
        old_logits, d_probes = self.logits[r - 1], (d[r].d_query, d[r - 1].d_z)
        d_logits = None if old_logits is None else torch.empty_like(old_logits)
        partials = self.new_partials(2, self.sizes.Du) if self.splits > 1 else d_probes
        attend_backward[self.grid](
            *self.capsules, self.query[r], self.z[r - 1], old_logits, self.row_scalars[r],
            self.attended[r], d[r].d_pooled, d_next_b, d_logits,
            d[r].weights, d[r].d_scores, d[r].d_agreement,
            None if d[r].weights is None else self.pulls[r], *partials,
            *self.arguments, **self.options,
        )
        if isinstance(partials, Tensor):
            for whole, summed in zip(d_probes, partials[: 2 if r else 1].sum(2), strict=False):
                whole.view_as(summed).copy_(summed)
        return d_logits

    def capsule_gradient(self, factors: Factors, d_U: Tensor) -> None:
        columns = min(self.width, 128)
        self.launch_capsule_gradient(factors, d_U, self.pulls.sum((0, 2)), columns, 3)

    def weight_gradients(self, factors: Factors) -> list[Tensor]:
        if self.fuses_products:
            return weight_gradients(self.tape, factors)
        return super().weight_gradients(factors)
