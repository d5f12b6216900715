// d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part that flows through U's norms.
// A block owns D capsules of one sample, so no sum needs an atomic. It takes them 32 at a time.
#pragma once

#include "tile.h"

namespace capsroute::gpu {

// The three products are one sum over the rows of all their slots, eight rows to a lane.
struct Terms {
  Slab coefficients, vectors;
};

template <int D>
CAPSROUTE_DEVICE Terms terms_of(const Problem& problem, const Gradients& grads, Index sample, unsigned eight) {
  const Sizes& sizes = problem.sizes;
  const Index sample_rows = sizes.T * sizes.J, padded_n = padded_scores(sizes);
  const unsigned eights = unsigned((sample_rows + 7) / 8), iterations = unsigned(sizes.iterations);
  const unsigned slots = eight / eights, product = (slots >= iterations) + (slots >= 2 * iterations);
  const Index done = Index(eight % eights) * 8, left = slots < 3 * iterations - 1 ? sample_rows - done : 0;
  const unsigned present = (1u << (left < 8 ? left : 8)) - 1;
  const Index row = (Index(slots - product * iterations) * sizes.B + sample) * sample_rows + done;
  const Bits* coefficients = product == 0 ? grads.weights : product == 1 ? grads.d_scores : grads.d_agreement;
  const Bits* vectors = product == 0 ? grads.d_pooled : product == 1 ? problem.tape.query : problem.tape.z;
  if (!present) return {};
  return {{coefficients + row * padded_n, padded_n, present}, {vectors + row * D, D, present}};
}

// How much of a capsule's centred features leaves its gradient: inverse_norm sum(d_score pearson).
template <class Real>
CAPSROUTE_DEVICE float pull_of_norm(const Problem& problem, const Gradients& grads, Index sample, Index i) {
  const Sizes& sizes = problem.sizes;
  const Index sample_rows = sizes.T * sizes.J, padded_n = padded_scores(sizes);
  float acc = 0;
  if (grads.norm_sums) {
    const Index tiles = tiles_per_sample(sizes) * sizes.J;
    for (Index tile = 0; tile < tiles; tile++) acc += grads.norm_sums[(sample * tiles + tile) * padded_n + i];
  } else {
    for (Index slot = 0; slot < sizes.iterations; slot++) {
      const Index first = (slot * sizes.B + sample) * sample_rows * padded_n + i;
      CAPSROUTE_UNROLL(16)
      for (Index row = 0; row < sample_rows; row++)
        acc += Real::unpack(grads.d_scores[first + row * padded_n]) * problem.tape.pearson[first + row * padded_n];
    }
  }
  return acc * problem.in.statistics[2 * (sample * sizes.N + i) + 1];
}

template <int D> struct GradientShared {
  float mean[D], pull[D];
};

template <class Real, int D> CAPSROUTE_KERNEL(D, 128) void capsule_gradient(Problem problem, Gradients grads) {
  CAPSROUTE_SHARED(GradientShared<D>, shared);
  const Sizes& sizes = problem.sizes;
  const Index N = sizes.N;
  const unsigned blocks = unsigned((N + D - 1) / D);
  const Index sample = unsigned(block_index()) / blocks, run = Index(unsigned(block_index()) % blocks) * D;
  if (const Index i = run + thread_index(); i < N) {
    shared.mean[thread_index()] = problem.in.statistics[2 * (sample * N + i)];
    shared.pull[thread_index()] = pull_of_norm<Real>(problem, grads, sample, i);
  }
  barrier();

  const unsigned eights = unsigned((sizes.T * sizes.J + 7) / 8 * (3 * sizes.iterations - 1));
  CAPSROUTE_UNROLL(1) for (Index first = run; first < N && first < run + D; first += kColumns) {
    Patch d_u[2] = {};  // Row g + 8 h of patch p is capsule 4 g + 2 p + h.
    CAPSROUTE_UNROLL(1) for (unsigned eight = 0; eight < eights; eight += 8) {
      Columns a[2], b[2];
      CAPSROUTE_UNROLL() for (int i = 0; i < 2; i++) {
        Terms terms = terms_of<D>(problem, grads, sample, eight + 4 * i + lane() % 4);
        if (terms.coefficients.present) terms.coefficients.first += first;
        a[i].load(terms.coefficients, 0, 0), b[i].load(terms.vectors, 0, warp() * kColumns);
      }
      CAPSROUTE_UNROLL()
      for (int i = 0; i < 2; i++) {
        CAPSROUTE_UNROLL()
        for (int p = 0; p < 2; p++) {
          add_32_terms<Real>(d_u[p], Fragments::of(a[i][2 * p], a[i][2 * p + 1]), {b[i][0], b[i][1], b[i][2], b[i][3]});
        }
      }
    }

    const Slab U = capsules_from(problem, sample, first);
    uint4 capsules[4];
    U.from(lane() / 4 * 4, feature(0)).load_rows(capsules);
    CAPSROUTE_UNROLL() for (int n = 0; n < 4; n++) {
      const int row = lane() / 4 * 4 + n, i = int(first - run) + row;
      Eight gradient{};
      if (U.present >> row & 1) {
        const Eight u = unpack_eight<Real>(capsules[n]);
        CAPSROUTE_EACH_COLUMN(e) gradient[e] = d_u[n / 2][n % 2][e] - shared.pull[i] * (u[e] - shared.mean[i]);
      }
      if (first + row < N) store_eight<Real>(grads.d_capsules + (sample * N + first + row) * D + feature(0), gradient);
    }
  }
}

}  // namespace capsroute::gpu
