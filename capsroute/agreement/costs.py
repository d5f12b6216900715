"""What each CPU kernel takes for a call, from its counted arithmetic and memory traffic.

Each count is weighted by its time in picoseconds, fitted to forward and backward on two cores, with
AVX2 and with AVX-512. Only the order of the totals matters.
"""

import math
from typing import NamedTuple

from capsroute.runtime.backends import CPU_PADDING
from capsroute.runtime.tensors import ceil_div, round_up

LANES = 8
NARROW = CPU_PADDING // 2  # Up to so many features, a kernel puts the inputs in its lanes.
LARGEST_TILE = 60_000  # vectors of `across_samples`, which keep a thread's scratch under 4 MB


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
            72 * matrices * D * K
            + B * N * (54 * K + 4_700)
            + count * (810 + 460 * (count > 1e6) + 530 * (count > 4e6))
        )
        return 770_000 + 20 * count * K + traffic + 340_000 * N * (matrices > J)

    def given_votes(self) -> float:
        B, N, J, R, D = self.B, self.N, self.J, self.R, round_up(self.D, CPU_PADDING)
        copying = 370 * (self.copies_votes or D > self.D) + 1_000 * self.transposes_votes
        used = self.D + 2 if self.D <= NARROW <= N else D  # The softmax counts as two features.
        each = (110 * self.passes * round_up(N, 4) + copying * N) * used + R * (20_000 + 210 * D)
        is_split = B == 1 and N * J * D >= 65_536
        return (0.5 if is_split else ceil_div(B, 2)) * (J * each + 2_300_000)

    def across_samples(self) -> float:
        B, N, J, D, _, R, *_ = self
        read = N * D * (1 if self.shares_votes else J)
        # Past the limit, narrow votes would take as much room once `given_votes` had padded them.
        padded = 0 if self.shares_votes else 10 * N * J
        if (tile := read + 5 * N * J + 8 * J * D) > max(LARGEST_TILE, padded):
            return math.inf
        logits = N * (820 * R + 700 * self.shares_votes)
        each = J * (59 * self.passes * N * D + logits + R * (520 + 310 * D)) + 410 * read
        vectors = ceil_div(B, 2 * LANES) + 0.4  # for each thread; wider ones leave more lanes idle
        return LANES * vectors * (each + 45 * R * tile * (tile > 16_000))

    def few_inputs(self) -> float:
        (B, N, _, D, _, R, *_), J = self, round_up(self.J, CPU_PADDING)
        if J * (N * (D + 5) + 8 * D) > LANES * LARGEST_TILE:
            return math.inf
        number = 38 * self.passes + 410 + 1_000 * self.transposes_votes
        each = J * (N * (number * D + 640 * R + 1_800) + 380 * R * D) + 11_000 * N * R
        return ceil_div(B, 2) * (each + 47_000) + 5_000_000 * self.transposes_votes

    def across_outputs(self) -> float:
        (B, N, _, D, _, R, *_), J = self, round_up(self.J, CPU_PADDING)
        each = R * (N * (280 * J + 43_000) + 980 * J * D + 95_000) + 44 * self.passes * N * J * D
        is_split = B == 1 and N * self.J * (D + 16) >= 262_144
        return (0.5 if is_split else ceil_div(B, 2)) * each + 2_000_000

    def shared_weights(self, has_weights: bool = True) -> float:
        """Without weights, it routes votes that all outputs share."""
        B, J, R, P = self.B, self.J, self.R, self.passes
        N, D = round_up(self.N, LANES), round_up(self.D, CPU_PADDING)
        K = round_up(self.K, CPU_PADDING) if has_weights else D
        matrix = K * round_up(self.D, 4) * has_weights
        used = self.K + 2 if self.K <= NARROW and N >= 32 else K
        each = P * (48 * N * used + 72 * matrix) + R * (560 * N + 60_000 + 120 * K + 230 * D)
        is_split = B == 1 and J * (N + D) * K > 400_000
        samples = 0.5 if is_split else ceil_div(B, 2)
        passes = P * ceil_div(B, 12)  # over the weights
        reading = self.matrices * (matrix * (140 + 25 * passes) + 20_000 * passes)
        return samples * (J * each + 110 * N * K + 1_600_000) + reading * has_weights + 2_900_000

    def paired_weights(self) -> float:
        B, N, J, D, K, R, *_ = self
        each = round_up(B, CPU_PADDING) * R * (J * (D * (11 * K + 830) + 1_300) + 510 * K)
        return ceil_div(N, 2) * each + J * D * (21_000 * B * R + 190 * N * K) + 11_000_000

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
