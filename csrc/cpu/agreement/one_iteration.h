// The steps of a single iteration that are no matrix product: the sum over inputs, and the squash.
// They read and write tensors as they are, in float32 or bfloat16.
#pragma once

#include "../parallel.h"
#include "lanes.h"
#include "squash.h"

namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration {

constexpr Index kNumbersForATask = 16 << 10;
constexpr Index kMostColumns = 2048, kFewColumns = 64;

// to = the sum of `count` rows of kLanes to kMostColumns numbers. The last vector may overlap the one before.
template <class Real> void add_wide_rows(float* to, const Real* x, Index count, Index width, Index stride) {
  Vec sums[kMostColumns / kLanes];
  const Index vectors = ceil_div(width, kLanes), last = width - kLanes;
  for (Index v = 0; v < vectors; v++) sums[v] = Vec{};
  for_row_blocks<4>(count, [&](Index i, auto rows) {
    for (Index v = 0; v < vectors; v++) {
      const Real* column = x + i * stride + min(v * kLanes, last);
      Vec sum = load(column);
      CAPSROUTE_UNROLL for (int n = 1; n < rows.kValue; n++) sum += load(column + n * stride);
      sums[v] += sum;
    }
  });
  for (Index v = 0; v < vectors; v++) store(to + min(v * kLanes, last), sums[v]);
}

// Narrow rows that lie side by side are taken several at a time, as one wide row.
template <class Real> void add_rows(float* to, const Real* x, Index count, Index width, Index stride) {
  const Index group = stride == width ? min(ceil_div(kFewColumns, width), count / 4) : 0;
  if (width >= kLanes && group < 2) return add_wide_rows(to, x, count, width, stride);
  const Index grouped = group * width < kLanes ? 0 : count / group * group;
  float sums[2 * kFewColumns];
  if (grouped) add_wide_rows(sums, x, count / group, group * width, group * width);
  for (Index d = 0; d < width; d++) {
    float sum = 0;
    for (Index i = 0; i < group && grouped; i++) sum += sums[i * width + d];
    for (Index i = grouped; i < count; i++) sum += to_float(x[i * stride + d]);
    to[d] = sum;
  }
}

inline void sum_inputs(const Array& x, float* out, int threads) {
  const Index B = x.sizes[0], count = x.sizes[1], width = x.sizes[2];
  const bool shares_columns = B < 2 * threads && count * width > 2 * kNumbersForATask && width > threads * kFewColumns;
  const Index parts = round_up(ceil_div(width, kMostColumns), shares_columns ? threads : 1);
  if (B * width == 0) return;
  const Index each = ceil_div(kNumbersForATask * parts, (count + 4) * width);
  in_parallel(ceil_div(B * parts, each), B * count * width > 4 * kNumbersForATask ? threads : 1, [&](Index task, int) {
    for (Index n = task * each; n < min(B * parts, (task + 1) * each); n++) {
      const Index b = n / parts, begin = n % parts * width / parts, end = (n % parts + 1) * width / parts;
      with_numbers(x.numbers, x.is_bfloat16, [&](auto* first) {
        add_rows(out + b * width + begin, first + b * x.strides[0] + begin, count, end - begin, x.strides[1]);
      });
    }
  });
}

// A vector's lanes are rows. They go along the first axis if that is the last in memory.
inline void squash(const Array& x, const Array& gradient, const Array& out, float k, int threads) {
  const Index rows = x.sizes[0] * x.sizes[1], D = x.sizes[2], inner = x.strides[0] == 1 ? 0 : 1;
  const Index step = kLanes * min(kMostTiles, kWidestRow / D), each = round_up(kNumbersForATask / (D + 4), step);
  in_parallel(ceil_div(rows, each), threads, [&](Index task, int) {
    static thread_local Vec buffer[2 * kWidestRow];
    Vec *const s = buffer, *const d_v = s + kWidestRow;
    for (Index first = task * each; first < min(rows, (task + 1) * each); first += step) {
      const Index count = min(step, rows - first);
      const auto lanes_of = [&](const Array& y) {
        return Lanes({1, 1, D, y.strides[1 - inner], 0, 0, y.strides[2], x.sizes[inner], y.strides[inner]}, first,
                     count);
      };
      lanes_of(x).read(s, x.numbers, x.is_bfloat16);
      if (gradient.numbers) lanes_of(gradient).read(d_v, gradient.numbers, gradient.is_bfloat16);
      for (Index begin = 0, end = D; begin < ceil_div(count, kLanes) * D; begin = end, end += D) {
        Vec squares{}, along{};
        for (Index n = begin; n < end; n++) squares += s[n] * s[n];
        for (Index n = begin; n < end && gradient.numbers; n++) along += s[n] * d_v[n];
        const Vec factor = squash_factor(squares, k),
                  slope = gradient.numbers ? squash_slope(squares, along, k) : Vec{};
        for (Index n = begin; n < end; n++) s[n] = gradient.numbers ? factor * d_v[n] + slope * s[n] : factor * s[n];
      }
      lanes_of(out).write(out.numbers, out.is_bfloat16, s);
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration
