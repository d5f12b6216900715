"""What each CPU kernel takes for a call, from its counted arithmetic and memory traffic.

Each count is weighted by its time in picoseconds, fitted to forward and backward on two AVX2 cores.
Only the order of the totals matters.
"""

import math
from typing import NamedTuple

from capsroute.runtime.backends import CPU_PADDING
from capsroute.runtime.tensors import ceil_div, round_up

LANES = 8
NARROW = CPU_PADDING // 2  # Up to so many features, a kernel puts the inputs in its lanes.
LARGEST_TILE = 100_000  # vectors of `across_samples`, which keep a thread's scratch near 3 MB


class Costs(NamedTuple):
    B: int
    N: int
    J: int
    D: int
    K: int
    R: int  # iterations
    matrices: int  # of the weights
    shares_votes: bool
    copies_votes: bool  # They are in 16 bits,
    transposes_votes: bool  # or their features do not lie side by side.

    @property
    def passes(self) -> int:
        return 2 * self.R - 1

    def votes(self) -> float:
        """Of making them. Beyond the cache, they also cost fresh pages."""
        B, N, J, D, K, _, matrices, *_ = self
        count = B * N * D * (1 if self.shares_votes else J)
        traffic = (
            127 * matrices * D * K
            + B * N * (209 * K + 7_000)
            + 441 * count * (1 + 2 * (count > 1e6))
        )
        return 5_000_000 + 14 * count * K + traffic + 184_000 * N * (matrices > J)

    def given_votes(self) -> float:
        B, N, J, R, D = self.B, self.N, self.J, self.R, round_up(self.D, CPU_PADDING)
        copying = 357 * (self.copies_votes or D > self.D) + 1_000 * self.transposes_votes
        used = self.D + 2 if self.D <= NARROW <= N else D  # The softmax counts as two features.
        each = (106 * self.passes * round_up(N, 4) + copying * N) * used + R * (11_700 + 411 * D)
        is_split = B == 1 and N * J * D >= 65_536
        return (0.5 if is_split else ceil_div(B, 2)) * (J * each + 347_000)

    def across_samples(self) -> float:
        B, N, J, D, _, R, *_ = self
        read = N * D * (1 if self.shares_votes else J)
        # Past the limit, narrow votes would take as much room once `given_votes` had padded them.
        padded = 0 if self.shares_votes else 10 * N * J
        if (tile := read + 5 * N * J + 8 * J * D) > max(LARGEST_TILE, padded):
            return math.inf
        logits = N * (820 * R + 507 * self.shares_votes)
        each = J * (55 * self.passes * N * D + logits + R * (737 + 352 * D)) + 408 * read
        vectors = ceil_div(B, 2 * LANES) + 0.4  # for each thread; wider ones leave more lanes idle
        return LANES * vectors * (each + 19 * R * tile * (tile > 16_000))

    def shared_weights(self, has_weights: bool = True) -> float:
        """Without weights, it routes votes that all outputs share."""
        J, R, P, samples = self.J, self.R, self.passes, ceil_div(self.B, 2)
        N, D = round_up(self.N, LANES), round_up(self.D, CPU_PADDING)
        K = round_up(self.K, CPU_PADDING) if has_weights else D
        matrix = K * D * has_weights
        used = self.K + 2 if self.K <= NARROW and N >= 32 else K
        each = P * (32 * N * used + 38 * matrix) + R * (1_424 * N + 15_900 + 304 * (K + D))
        reading = self.matrices * matrix * (851 + 22 * P * ceil_div(samples, 6))
        return samples * (J * each + 348 * N * K + 252_000) + reading + 5_000_000

    def paired_weights(self) -> float:
        B, N, J, D, K, R, *_ = self
        each = round_up(B, CPU_PADDING) * R * (J * (D * (12 * K + 534) + 1_437) + 362 * K)
        return ceil_div(N, 2) * each + J * D * (9_200 * B * R + 535 * N * K) + 11_000_000

    def votes_pay(self) -> bool:
        """Whether it is cheaper to make the votes than to apply shared weights in each pass."""
        if self.shares_votes:
            routing = min(self.shared_weights(has_weights=False), self.across_samples())
            return self.votes() + routing < self.shared_weights()
        # This is for plain PyTorch, which has no `across_samples`. It counts multiply-adds.
        (B, N, J, D, K, *_), wide = self, round_up(self.K, CPU_PADDING)
        reading = 8 / B  # Reading a weight costs as much as eight rows' products.
        with_votes = J * D * (K * max(N, reading) + 4 * N * self.passes) + 1e6 / B
        weights = round_up(D, CPU_PADDING) * max(1, reading)
        return with_votes < J * self.passes * wide * (round_up(N, 16) + weights)
