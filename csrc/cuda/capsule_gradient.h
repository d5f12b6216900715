// d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part that flows through U's norms.
// A block owns 64 capsules of one picture, so no sum needs an atomic.
#pragma once

#include "tile.h"

namespace capsroute::gpu {

constexpr int kGradientPatches = 4, kGradientCapsules = kGradientPatches * kRows;

struct GradientShared {
  alignas(16) Bits transposed[kGradientCapsules][kColumns];  // 32 rows of coefficients
  float norm_shares[4][kGradientCapsules];                   // sums of d_score * pearson
};

template <class Real, int D> CAPSROUTE_KERNEL(D) void capsule_gradient(Problem problem, Gradients grads) {
  CAPSROUTE_SHARED(GradientShared, shared);
  const Sizes& sizes = problem.sizes;
  const Index N = sizes.N, blocks = (N + kGradientCapsules - 1) / kGradientCapsules;
  const Index picture = block_index() / blocks, first = block_index() % blocks * kGradientCapsules;
  const Index picture_rows = sizes.T * sizes.J, padded_n = padded_scores(sizes);
  constexpr int kItems = 4 * kGradientCapsules;  // each is eight rows of one capsule's column
  for (int item = thread_index(); item < kItems; item += D)
    shared.norm_shares[item / kGradientCapsules][item % kGradientCapsules] = 0;

  Patch d_u[kGradientPatches] = {};
  const auto add_product = [&](const Bits* coefficients, const Bits* vectors, Index slots,
                               const float* pearson) {
    for (Index slot = 0; slot < slots; slot++) {
      for (Index done = 0; done < picture_rows; done += kColumns) {
        const Index row = (slot * sizes.B + picture) * picture_rows + done, left = picture_rows - done;
        barrier();
        for (int item = thread_index(); item < kItems; item += D) {
          const int part = item / kGradientCapsules, i = item % kGradientCapsules;
          Eight column{};
          CAPSROUTE_EACH_COLUMN(e) {
            if (8 * part + e >= left || first + i >= N) continue;
            const Index place = (row + 8 * part + e) * padded_n + first + i;
            column[e] = Real::unpack(coefficients[place]);
            if (pearson) shared.norm_shares[part][i] += column[e] * pearson[place];
          }
          store_eight<Real>(&shared.transposed[i][8 * part], column);
        }
        barrier();
        add_weighted_rows<Real>(d_u, shared.transposed, 0, {vectors + row * D, D, ballot(lane() < left)});
      }
    }
  };
  add_product(grads.weights, grads.d_pooled, sizes.iterations, nullptr);
  add_product(grads.d_scores, problem.tape.query, sizes.iterations, problem.tape.pearson);
  add_product(grads.d_agreement, problem.tape.z, sizes.iterations - 1, nullptr);

  const auto& in = problem.in;
  const int feature = warp() * kColumns + my_column();
  CAPSROUTE_UNROLL() for (int p = 0; p < kGradientPatches; p++) CAPSROUTE_EACH_ROW(h) {
    const int i = p * kRows + my_row(h);
    const Index place = picture * N + first + i;
    if (first + i >= N) continue;
    Eight gradient{};
    if (!in.mask || in.mask[place]) {
      const auto& shares = shared.norm_shares;
      const float mean = in.statistics[2 * place], norm = in.statistics[2 * place + 1];
      const float pull = (shares[0][i] + shares[1][i] + shares[2][i] + shares[3][i]) * norm;
      const Bits* capsule = in.capsules + picture * in.picture_stride + (first + i) * in.capsule_stride;
      const Eight u = load_eight<Real>(capsule + feature);
      CAPSROUTE_EACH_COLUMN(e) gradient[e] = d_u[p][h][e] - pull * (u[e] - mean);
    }
    store_eight<Real>(grads.d_capsules + place * D + feature, gradient);
  }
}

}  // namespace capsroute::gpu
