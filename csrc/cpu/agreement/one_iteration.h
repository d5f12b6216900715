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

struct Scratch {
  static constexpr Index kFloats = kLanes * (kWidestRow + 2), kMostRows = 256;
  float s[kFloats], d_v[kFloats], result[kFloats], factors[kMostRows], slopes[kMostRows];
};

// to[row] = x[row] . y[row], for dense rows. What follows a row may be NaN.
inline void dot_rows(float* to, const float* x, const float* y, Index rows, Index D) {
  for (Index row = 0; row < rows && D == 1; row += kLanes) store(to + row, load(x + row) * load(y + row));
  const Index last = (D - 1) / kLanes * kLanes;
  IntVec is_own;
  for (int lane = 0; lane < kLanes; lane++) is_own[lane] = last + lane < D ? -1 : 0;
  for (Index row = 0; row < rows && D > 1; row += 4, x += 4 * D, y += 4 * D) {
    Vec sums[4];
    CAPSROUTE_UNROLL for (int n = 0; n < 4; n++) {
      sums[n] = Vec(IntVec(load(x + n * D + last) * load(y + n * D + last)) & is_own);
    }
    for (Index d = 0; d < last; d += kLanes) {
      CAPSROUTE_UNROLL for (int n = 0; n < 4; n++) sums[n] += load(x + n * D + d) * load(y + n * D + d);
    }
    store_quad(to + row, sum_lanes(sums));
  }
}

// Dense rows. What a row's last vector writes past its end, the next row replaces.
template <bool is_backward> void squash_rows(Scratch& own, Index rows, Index D, float k) {
  dot_rows(own.factors, own.s, own.s, rows, D);
  if (is_backward) dot_rows(own.slopes, own.s, own.d_v, rows, D);
  for (Index row = 0; row < rows; row += kLanes) {
    const Vec squares = load(own.factors + row);
    store(own.factors + row, squash_factor(squares, k));
    if (is_backward) store(own.slopes + row, squash_slope(squares, load(own.slopes + row), k));
  }
  const auto write = [&](Index n, auto factor, auto slope) {
    store(own.result + n, is_backward ? factor * load(own.d_v + n) + slope * load(own.s + n) : factor * load(own.s + n));
  };
  for (Index row = 0; row < rows && D == 1; row += kLanes) write(row, load(own.factors + row), load(own.slopes + row));
  for (Index row = 0; row < rows && D > 1; row++) {
    const Vec factor = splat(own.factors[row]), slope = splat(own.slopes[row]);
    for (Index d = 0; d < D; d += kLanes) write(row * D + d, factor, slope);
  }
}

// Tiles of D vectors, whose lanes are rows.
inline void squash_lanes(Vec* s, const Vec* d_v, Index tiles, Index D, float k) {
  for (Index begin = 0, end = D; begin < tiles * D; begin = end, end += D) {
    Vec squares{}, along{};
    for (Index n = begin; n < end; n++) squares += s[n] * s[n];
    for (Index n = begin; n < end && d_v; n++) along += s[n] * d_v[n];
    const Vec factor = squash_factor(squares, k), slope = d_v ? squash_slope(squares, along, k) : Vec{};
    for (Index n = begin; n < end; n++) s[n] = d_v ? factor * d_v[n] + slope * s[n] : factor * s[n];
  }
}

// Either all three are dense, or x has its first axis last in memory. `out` may be x.
inline void squash(const Array& x, const Array& gradient, const Array& out, float k, int threads) {
  const Index rows = x.sizes[0] * x.sizes[1], D = x.sizes[2];
  const bool is_turned = x.strides[0] < x.sizes[1] * D && x.sizes[0] > 1;
  const Index step = is_turned ? kLanes * min(kMostTiles, kWidestRow / D) : min(round_up(kWidestRow / D, kLanes), Scratch::kMostRows);
  const Index each = round_up(kNumbersForATask / (D + 2), step);
  in_parallel(ceil_div(rows, each), threads, [&](Index task, int) {
    Scratch& own = of_this_thread<Scratch>();
    for (Index first = task * each; first < min(rows, (task + 1) * each); first += step) {
      const Index count = min(step, rows - first);
      if (is_turned) {
        const auto lanes_of = [&](const Array& y) {
          return Lanes({1, 1, D, y.strides[1], 0, 0, y.strides[2], x.sizes[0], y.strides[0]}, first, count);
        };
        Vec *const s = reinterpret_cast<Vec*>(own.s), *const d_v = reinterpret_cast<Vec*>(own.d_v);
        lanes_of(x).read(s, x.numbers, x.is_bfloat16);
        if (gradient.numbers) lanes_of(gradient).read(d_v, gradient.numbers, gradient.is_bfloat16);
        squash_lanes(s, gradient.numbers ? d_v : nullptr, ceil_div(count, kLanes), D, k);
        lanes_of(out).write(out.numbers, out.is_bfloat16, s);
        continue;
      }
      const auto read = [&](float* to, const Array& y) {
        with_numbers(y.numbers, y.is_bfloat16, [&](auto* numbers) { convert(to, numbers + first * D, count * D); });
      };
      read(own.s, x);
      if (gradient.numbers) read(own.d_v, gradient);
      (gradient.numbers ? squash_rows<true> : squash_rows<false>)(own, count, D, k);
      with_numbers(out.numbers, out.is_bfloat16, [&](auto* numbers) { convert(numbers + first * D, own.result, count * D); });
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration
