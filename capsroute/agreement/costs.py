"""What each order of products costs one sample, counted in the multiply-adds of a CPU kernel.

Memory traffic, exponentials and the host's work count as the multiply-adds that take as long.
"""

from typing import NamedTuple

from capsroute.runtime.backends import CPU_PADDING
from capsroute.runtime.tensors import round_up

SOFTMAX, ROW = 40, 1_000  # for each logit, and for each output of an iteration


class Costs(NamedTuple):
    B: int
    N: int
    J: int
    D: int
    K: int
    iterations: int

    @property
    def passes(self) -> int:
        return 2 * self.iterations - 1

    def votes_pay(self, matrices: int) -> bool:
        """Whether it is cheaper to make the votes than to apply the weights in each pass."""
        (B, N, J, D, K, _), wide = self, round_up(self.K, CPU_PADDING)
        matrix = wide * round_up(D, CPU_PADDING)
        if matrices == 1:
            product = N * K * (0.7 * D + 30) + (60 * K * D + 3e6) / B
            without = self.of_shared(K) + 1.3 * J * self.passes * matrix
            return product + min(self.of_shared(D), self.across_samples()) < without
        reading = 8 / B  # Reading a weight costs as much as eight rows' products.
        with_votes = J * D * (K * max(N, reading) + 4 * N * self.passes) + 1e6 / B
        return with_votes < J * self.passes * (wide * round_up(N, 16) + matrix * max(1, reading))

    def of_shared(self, width: int) -> float:
        """Of routing vectors that all outputs share."""
        rows, width = round_up(self.N, 8), round_up(width, CPU_PADDING)
        each = self.passes * rows * width + self.iterations * (SOFTMAX * rows + ROW)
        return self.J * each + 25 * self.N * width

    def across_samples(self) -> float:
        B, N, J, D, _, iterations = self
        each = N * D * (2 * self.passes + 10) + iterations * (SOFTMAX * N + 8 * D)
        return J * each * round_up(B, 16) / B
