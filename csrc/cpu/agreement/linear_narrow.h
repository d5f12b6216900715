// The products of linear.h for capsules so narrow that they would leave most of a vector idle. Here the lanes go across
// a matrix's M rows, which it transposes:
//     y = x W^T        d_x = d_y W        d_W^T = x^T d_y
#pragma once

#include "../simd/transpose.h"
#include "linear_dots.h"

namespace capsroute::CAPSROUTE_ISA::agreement::linear::narrow {

constexpr Index kColumns = 1024;  // of W^T at a time

// Of y or d_y. Several inputs that share one are better taken as one wide capsule.
inline bool suits(const Array& y, Index K) {
  return 2 * K <= kLanes && y.sizes[2] >= 2 * kLanes && (y.strides[1] || y.sizes[1] == 1) && y.sizes[0] > 0;
}

// Those columns of W_i^T.
inline Rows read_weights(const Array& W, Index input, Index first, Index count, float* room) {
  const Rows to{room, kColumns + kPadding};
  with_numbers(W.numbers, W.is_bfloat16, [&](const auto* all) {
    read_dense(to, all + first * W.strides[0] + input * W.strides[1], count, W.sizes[2]);
  });
  return to;
}

inline ConstRows read_capsules(const Array& x, Index input, Index first, Index count, float* room) {
  with_numbers(x.numbers, x.is_bfloat16, [&](const auto* all) {
    for (Index n = 0; n < count; n++)
      convert(room + n * kLanes, all + (first + n) * x.strides[0] + input * x.strides[1], x.sizes[2]);
  });
  return {room, kLanes};
}

// Calls body(input, first, count) for runs of at most `most` of each input's `size` rows or columns.
template <class Body> void for_runs(const Array& y, Index size, Index most, Index step, int threads, Body body) {
  const Index I = y.sizes[1];
  if (y.sizes[0] * I * y.sizes[2] < 16 << 10) threads = 1;
  const Index runs = round_up(ceil_div(size, most), I % threads && I < 4 * threads ? threads : 1);
  const Index each = round_up(ceil_div(size, runs), step);
  in_parallel(I * runs, threads, [&](Index task, int) {
    if (const Index first = task % runs * each; first < size) body(task / runs, first, min(each, size - first));
  });
}

inline void forward(const Array& x, const Array& W, const Array& y, int threads) {
  const Index B = y.sizes[0], M = y.sizes[2];
  const auto multiply = [&](Index input, Index row, Index rows, Index column, Index columns) {
    Scratch& scratch = of_this_thread<Scratch>();
    const ConstRows left = read_capsules(x, input, row, rows, scratch.left);
    for_chunks(columns, kColumns, [&](Index first, Index some) {
      float* const to = static_cast<float*>(y.numbers) + row * y.strides[0] + input * y.strides[1] + column + first;
      write_sums(rows, x.sizes[2], some, left, 1, read_weights(W, input, column + first, some, scratch.right),
                 Rows{to, y.strides[0]});
    });
  };
  if (B >= 8)
    return for_runs(y, B, kTileRows, 1, threads, [&](Index i, Index row, Index rows) { multiply(i, row, rows, 0, M); });
  for_runs(y, M, M, kPadding, threads,
           [&](Index i, Index column, Index columns) { multiply(i, 0, B, column, columns); });
}

inline void capsule_gradient(const Array& d_y, const Array& W, const Array& d_x, int threads) {
  const Index K = W.sizes[2];
  for_runs(d_y, d_y.sizes[0], kTileRows, 1, threads, [&](Index input, Index row, Index rows) {
    Scratch& scratch = of_this_thread<Scratch>();
    const Rows result{scratch.result, kPadding};
    const ConstRows all{static_cast<const float*>(d_y.numbers) + input * d_y.strides[1], d_y.strides[0]};
    fill(result.first, rows * kPadding, 0);
    for_chunks(d_y.sizes[2], kColumns, [&](Index first, Index some) {
      const RowList<const float, kTileRows> left(all.from_column(first), row, rows);
      const RowList<const float, kLanes> right(read_weights(W, input, first, some, scratch.right), 0, K);
      add_dot_products(rows, K, some, left.rows, right.rows, result);
    });
    write_rows(d_x, row, rows, {input, 1, 0, K}, result);
  });
}

inline void weight_gradient(const Array& d_y, const Array& x, const Array& d_W, int threads) {
  const Index K = x.sizes[2];
  for_runs(d_y, d_y.sizes[2], kColumns, kPadding, threads, [&](Index input, Index column, Index columns) {
    Scratch& scratch = of_this_thread<Scratch>();
    const Rows result{scratch.result, kColumns + kPadding};
    for_chunks(d_y.sizes[0], 32, [&](Index first, Index some) {
      const float* right[32];
      list_rows(right, d_y, first, some, {input, 1, column, columns}, scratch.right);
      const ConstRows left = read_capsules(x, input, first, some, scratch.left);
      weighted_sums(K, some, round_up(columns, kPadding), ConstRows{left.first, 1}, left.stride,
                    Listed<const float>{right}, result, first ? Write::kAdd : Write::kReplace);
    });
    with_numbers(d_W.numbers, d_W.is_bfloat16, [&](auto* all) {
      write_dense(all + column * d_W.strides[0] + input * d_W.strides[1], {result.first, result.stride}, columns, K);
    });
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::linear::narrow
