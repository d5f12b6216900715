// One block's work: up to 16 tokens of one picture, for one output capsule j.
// It has D / 32 warps. Of a vector, warp w holds the features from 32 w on; of the scores, the
// capsules from 32 w on, in each run of D capsules.
#pragma once

#include "patch.h"

namespace capsroute::gpu {

constexpr float kLowest = -3.0e38f;  // a finite start for a running maximum, as -inf - -inf is NaN

enum RowScalar { kQueryNorm, kTop, kTotal, kCount, kRowScalars };

struct alignas(8) Statistics { float mean, inverse_norm; };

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

CAPSROUTE_DEVICE Index padded_scores(const Sizes& sizes) {
  return (sizes.N + kScorePadding - 1) / kScorePadding * kScorePadding;
}

// Capsules `first` to `first + 31` of a picture.
CAPSROUTE_DEVICE Slab capsules_from(const Problem& problem, Index picture, Index first) {
  const auto& in = problem.in;
  const Index N = problem.sizes.N, i = first + lane();
  return {in.capsules + picture * in.picture_stride + first * in.capsule_stride, in.capsule_stride,
          ballot(i < N && (!in.mask || in.mask[picture * N + i]))};
}

CAPSROUTE_DEVICE bool has_column(const Slab& capsules, int e) {
  return capsules.present >> (my_column() + e) & 1;
}

template <int D> struct Shared {
  Operand<D> operand[2];
  alignas(16) float partial[2][kRows][D / kColumns];
};

template <class Real, int D> class Tile {
 public:
  static constexpr int kWarps = D / kColumns;

  CAPSROUTE_DEVICE Tile(const Problem& problem, Shared<D>& shared) : problem(problem), shared(shared) {
    const Sizes& sizes = problem.sizes;
    // There are fewer than 2^31 blocks, and a 64-bit division is slow.
    const unsigned tiles = unsigned((sizes.T + kRows - 1) / kRows), J = unsigned(sizes.J), block = unsigned(block_index());
    const Index first = Index(block / J % tiles) * kRows;
    j = int(block % J);
    picture = block / J / tiles;
    first_token = picture * sizes.T + first;
    tokens = int(sizes.T - first < kRows ? sizes.T - first : kRows);
  }

  // ---- Global memory: arrays of [slots, B T, J, width]. A null one is not stored to.

  CAPSROUTE_DEVICE bool is_live(int h) const { return my_row(h) < tokens; }

  CAPSROUTE_DEVICE Index row(int slot, int h) const {
    const Sizes& sizes = problem.sizes;
    return (slot * sizes.B * sizes.T + first_token + my_row(h)) * sizes.J + j;
  }

  template <class T> CAPSROUTE_DEVICE Patch load(const T* array, int slot, Index width, Index column) const {
    Patch x{};
    CAPSROUTE_EACH_ROW(h)
      if (is_live(h)) x[h] = load_eight<Real>(array + row(slot, h) * width + column + my_column());
    return x;
  }

  template <class T> CAPSROUTE_DEVICE void store(T* array, int slot, Index width, Index column, const Patch& x) const {
    CAPSROUTE_EACH_ROW(h)
      if (array && is_live(h)) store_eight<Real>(array + row(slot, h) * width + column + my_column(), x[h]);
  }

  CAPSROUTE_DEVICE Patch load_vectors(const Bits* array, int slot) const {
    return load(array, slot, D, warp() * kColumns);
  }
  template <class T> CAPSROUTE_DEVICE void store_vectors(T* array, int slot, const Patch& x) const {
    store(array, slot, D, warp() * kColumns, x);
  }
  CAPSROUTE_DEVICE Patch load_scores(const float* array, int slot, Index first) const {
    return load(array, slot, padded_scores(problem.sizes), first);
  }
  template <class T> CAPSROUTE_DEVICE void store_scores(T* array, int slot, Index first, const Patch& x) const {
    store(array, slot, padded_scores(problem.sizes), first, x);
  }

  // Of this lane's column e of some capsules; 0 if it is absent.
  CAPSROUTE_DEVICE Statistics statistics(const Slab& capsules, Index first, int e) const {
    const auto* all = reinterpret_cast<const Statistics*>(problem.in.statistics);
    Statistics found{};
    if (has_column(capsules, e)) found = all[picture * problem.sizes.N + first + my_column() + e];
    return found;
  }

  CAPSROUTE_DEVICE int feature(int e) const { return warp() * kColumns + my_column() + e; }

  CAPSROUTE_DEVICE void drop_out(int r, Patch& x) const {
    CAPSROUTE_EACH_ROW(h) {
      if (!problem.in.keep || !is_live(h)) continue;
      const uint2 keep = *reinterpret_cast<const uint2*>(problem.in.keep + row(r, h) * D + feature(0));
      CAPSROUTE_EACH_COLUMN(e)
        x[h][e] *= (e < 4 ? keep.x : keep.y) >> e % 4 * 8 & 0xff ? problem.options.keep_scale : 0;
    }
  }

  // c_i, given the top and the sum of its row. With J = 1, a softmax over outputs is always 1.
  CAPSROUTE_DEVICE float coupling(float logit, float top, float total, bool is_present) const {
    const float c = fast_exp(logit - top) * fast_divide(1, fmaxf(total, 1));
    return is_present ? problem.options.softmax_over_outputs ? 1 : c : 0;
  }

  // ---- Shared memory: two operands of 16 rows, to which each warp gives 32 columns.

  CAPSROUTE_DEVICE void put(int operand, const Patch& x) const { shared.operand[operand].template put<Real>(x); }

  // Makes x the first operand, once every warp is done with the last one.
  CAPSROUTE_DEVICE void publish(const Patch& x) const {
    barrier();
    put(0, x);
    barrier();
  }

  // The first operand times W^T, for a D x D matrix W.
  CAPSROUTE_DEVICE Patch times_transposed(const Bits* W) const {
    Patch c[1] = {};
    add_dot_products<Real, D>(c, shared.operand, {W + warp() * kColumns * D, D, kAllRows});
    return c[0];
  }

  // `sum` plus an operand times W.
  CAPSROUTE_DEVICE Patch add_times(const Patch& sum, int operand, const Bits* W) const {
    Patch c[1] = {sum};
    const auto rows_from = [=](int k) { return Slab{W + k * D, D, kAllRows}; };
    add_weighted_rows<Real>(c, shared.operand + operand, D, rows_from);
    return c[0];
  }

  // c += the operands times the run of D capsules from `run` on.
  template <int count> CAPSROUTE_DEVICE void add_weighted_capsules(Patch (&c)[count], Index run) const {
    const Index left = problem.sizes.N - run;
    const auto rows_from = [&](int k) { return capsules_from(problem, picture, run + k); };
    add_weighted_rows<Real>(c, shared.operand, int(left < D ? left : D), rows_from);
  }

  // Combines every lane's number for each row, in a fixed order. It holds a barrier.
  template <class Combine> CAPSROUTE_DEVICE PerRow reduce(PerRow x, Combine combine) {
    turn ^= 1;  // A slow warp may still be reading the other buffer.
    CAPSROUTE_EACH_ROW(h) {
      x[h] = combine(x[h], shuffle_xor(x[h], 1));
      x[h] = combine(x[h], shuffle_xor(x[h], 2));
      if (my_column() == 0) shared.partial[turn][my_row(h)][warp()] = x[h];
    }
    barrier();
    CAPSROUTE_EACH_ROW(h) {
      x[h] = shared.partial[turn][my_row(h)][0];
      CAPSROUTE_UNROLL() for (int w = 1; w < kWarps; w++) x[h] = combine(x[h], shared.partial[turn][my_row(h)][w]);
    }
    return x;
  }

  CAPSROUTE_DEVICE PerRow sum(PerRow x) { return reduce(x, [](float a, float b) { return a + b; }); }
  CAPSROUTE_DEVICE PerRow max(PerRow x) { return reduce(x, [](float a, float b) { return fmaxf(a, b); }); }

  CAPSROUTE_DEVICE PerRow dot(const Patch& a, const Patch& b) {
    PerRow total{};
    CAPSROUTE_EACH(h, e) total[h] += a[h][e] * b[h][e];
    return sum(total);
  }

  // Subtracts each row's mean from its features. The padding is 0 before and after.
  CAPSROUTE_DEVICE void centre(Patch& x) {
    PerRow total{};
    CAPSROUTE_EACH(h, e) total[h] += x[h][e];
    total = sum(total);
    const int features = int(problem.sizes.features);
    const PerRow mean{{total[0] / features, total[1] / features}};
    CAPSROUTE_EACH(h, e) x[h][e] = feature(e) < features ? x[h][e] - mean[h] : 0;
  }

  const Problem& problem;
  Shared<D>& shared;
  Index picture, first_token;
  int j, tokens, turn = 0;
};

}  // namespace capsroute::gpu
