// A tile is up to 16 tokens of one sample, for one output capsule j. This is its place in global
// memory. Of a vector, warp w holds the features from 32 w on; of the scores, the capsules from
// 32 w on, in each run of D capsules.
#pragma once

#include "patch.h"

namespace capsroute::gpu {

constexpr float kLowest = -3.0e38f;  // a finite start for a running maximum, as -inf - -inf is NaN

enum RowScalar { kQueryNorm, kMax, kSum, kCount, kRowScalars };

struct alignas(8) Statistics {
  float mean, inverse_norm;
};

// One number for each of a lane's two rows.
struct PerRow {
  float x[2];
  CAPSROUTE_DEVICE float& operator[](int h) { return x[h]; }
  CAPSROUTE_DEVICE float operator[](int h) const { return x[h]; }
};

// On [-1, 1] this Pade approximant is within 5e-8 of tanh.
CAPSROUTE_DEVICE float tanh_of_correlation(float x) {
  const float square = x * x;
  return fast_divide(x * ((square + 105) * square + 945), (square * 15 + 420) * square + 945);
}

CAPSROUTE_DEVICE float inverse_norm(float squares, float eps) {
  return squares <= eps ? 0 : inverse_root(squares + eps);
}

CAPSROUTE_DEVICE float sum_over_quad(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// Lane 4 g + t gets the sum over all g of its column g. Each step hands half of the columns over.
CAPSROUTE_DEVICE float sum_over_rows(Eight x) {
  CAPSROUTE_UNROLL() for (int half = 4; half > 0; half /= 2) {
    const bool keeps_upper = lane() / 4 & half;
    CAPSROUTE_UNROLL() for (int e = 0; e < half; e++) {
      const float lower = x[e], upper = x[e + half];
      x[e] = (keeps_upper ? upper : lower) + shuffle_xor(keeps_upper ? lower : upper, 4 * half);
    }
  }
  return x[0];
}

CAPSROUTE_DEVICE Index padded_scores(const Sizes& sizes) {
  return (sizes.N + kScorePadding - 1) / kScorePadding * kScorePadding;
}

// Capsules `first` to `first + 31` of a sample.
CAPSROUTE_DEVICE Slab capsules_from(const Problem& problem, Index sample, Index first, unsigned present) {
  const auto& in = problem.in;
  return {in.capsules + sample * in.sample_stride + first * in.capsule_stride, in.capsule_stride, present};
}

CAPSROUTE_DEVICE Slab capsules_from(const Problem& problem, Index sample, Index first) {
  const Index N = problem.sizes.N, i = first + lane();
  return capsules_from(problem, sample, first, ballot(i < N && (!problem.in.mask || problem.in.mask[sample * N + i])));
}

CAPSROUTE_DEVICE bool has_column(const Slab& capsules, int e) { return capsules.present >> (my_column() + e) & 1; }

CAPSROUTE_DEVICE int feature(int e) { return warp() * kColumns + my_column() + e; }

// There are fewer than 2^31 blocks, and a 64-bit division is slow.
CAPSROUTE_DEVICE unsigned tiles_per_sample(const Sizes& sizes) { return unsigned((sizes.T + kRows - 1) / kRows); }

// Rows, and the numbers in one, are counted in `Count`.
template <class Real, int D, class Count> class Tile {
 public:
  // Each j has its own tiles, and `index` counts them through all samples.
  CAPSROUTE_DEVICE Tile(const Problem& problem, unsigned index, int j) : problem(problem), index(index), j(j) {
    const Sizes& sizes = problem.sizes;
    const Index first = Index(index % tiles_per_sample(sizes)) * kRows;
    sample = index / tiles_per_sample(sizes);
    first_token = sample * sizes.T + first;
    tokens = int(sizes.T - first < kRows ? sizes.T - first : kRows);
  }

  // Arrays are [slots, B T, J, width]. A null one is not stored to.

  CAPSROUTE_DEVICE bool is_valid(int h) const { return my_row(h) < tokens; }

  CAPSROUTE_DEVICE Index row(int slot, int h) const {
    const Sizes& sizes = problem.sizes;
    return (slot * Count(sizes.B) * Count(sizes.T) + Count(first_token) + my_row(h)) * Count(sizes.J) + j;
  }

  template <class T> CAPSROUTE_DEVICE Patch load(const T* array, int slot, Count width, Index column) const {
    Patch x{};
    CAPSROUTE_EACH_ROW(h)
      if (is_valid(h)) x[h] = load_eight<Real>(array + row(slot, h) * width + column + my_column());
    return x;
  }

  template <class T> CAPSROUTE_DEVICE void store(T* array, int slot, Count width, Index column, const Patch& x) const {
    CAPSROUTE_EACH_ROW(h)
      if (array && is_valid(h)) store_eight<Real>(array + row(slot, h) * width + column + my_column(), x[h]);
  }

  CAPSROUTE_DEVICE Patch load_vectors(const Bits* array, int slot) const {
    return load(array, slot, D, warp() * kColumns);
  }
  // The same, for more registers: no row is unpacked, and so waited for, before the next is asked for.
  CAPSROUTE_DEVICE Patch load_rows_at_once(const Bits* array, int slot) const {
    uint4 rows[2] = {};
    CAPSROUTE_EACH_ROW(h)
      if (is_valid(h)) rows[h] = read_only<uint4>(array + row(slot, h) * D + feature(0));
    return {{unpack_eight<Real>(rows[0]), unpack_eight<Real>(rows[1])}};
  }
  template <class T> CAPSROUTE_DEVICE void store_vectors(T* array, int slot, const Patch& x) const {
    store(array, slot, D, warp() * kColumns, x);
  }
  CAPSROUTE_DEVICE Patch load_scores(const float* array, int slot, Index first) const {
    return load(array, slot, Count(padded_scores(problem.sizes)), first);
  }
  template <class T> CAPSROUTE_DEVICE void store_scores(T* array, int slot, Index first, const Patch& x) const {
    store(array, slot, Count(padded_scores(problem.sizes)), first, x);
  }

  // Of this lane's column e of some capsules; 0 if it is absent.
  CAPSROUTE_DEVICE Statistics statistics(const Slab& capsules, Index first, int e) const {
    const auto* all = reinterpret_cast<const Statistics*>(problem.in.statistics);
    Statistics found{};
    if (has_column(capsules, e)) found = all[sample * problem.sizes.N + first + my_column() + e];
    return found;
  }

  CAPSROUTE_DEVICE void drop_out(int r, Patch& x) const {
    CAPSROUTE_EACH_ROW(h) {
      if (!problem.in.keep || !is_valid(h)) continue;
      const uint2 keep = *reinterpret_cast<const uint2*>(problem.in.keep + row(r, h) * D + feature(0));
      CAPSROUTE_EACH_COLUMN(e)
        x[h][e] *= (e < 4 ? keep.x : keep.y) >> e % 4 * 8 & 0xff ? problem.options.keep_scale : 0;
    }
  }

  // c_i, given the max and the sum of its row. With J = 1, a softmax over outputs is always 1.
  CAPSROUTE_DEVICE float coupling(float logit, float b_max, float b_sum, bool is_present) const {
    const float c = fast_exp(logit - b_max) * fast_divide(1, fmaxf(b_sum, 1));
    return is_present ? problem.options.softmax_over_outputs ? 1 : c : 0;
  }

  const Problem& problem;
  Index sample, first_token;
  unsigned index;
  int j, tokens;
};

}  // namespace capsroute::gpu
