// p = sum_i u_i, for rows of any width.
#pragma once

#include "../parallel.h"
#include "../simd/float16.h"

namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration {

constexpr Index kNumbersForATask = 16 << 10;
constexpr Index kMostColumns = 2048, kFewColumns = 64;

// to = the sum of `count` rows of kLanes to kMostColumns numbers. The last vector may overlap the one before.
template <class Real> void add_wide_rows(float* to, const Real* x, Index count, Index width, Index stride) {
  const Index vectors = ceil_div(width, kLanes), last = width - kLanes;
  // Where the order of reading matters little, the sums stay in registers.
  if (vectors <= 4 || count * stride <= 4096) {
    return for_row_blocks<4>(vectors, [&](Index first, auto some) {
      const auto at = [&](int v) { return min((first + v) * kLanes, last); };
      Vec even[some.kValue] = {}, odd[some.kValue] = {};
      for (Index i = 1; i < count; i += 2) {
        CAPSROUTE_UNROLL for (int v = 0; v < some.kValue; v++) {
          even[v] += load(x + (i - 1) * stride + at(v));
          odd[v] += load(x + i * stride + at(v));
        }
      }
      CAPSROUTE_UNROLL for (int v = 0; v < some.kValue; v++) {
        store(to + at(v), even[v] + odd[v] + (count % 2 ? load(x + (count - 1) * stride + at(v)) : Vec{}));
      }
    });
  }
  Vec sums[kMostColumns / kLanes];
  for_row_blocks<4>(count, [&](Index i, auto rows) {
    const bool is_first = i == 0, is_last = i + rows.kValue == count;
    for (Index v = 0; v < vectors; v++) {
      const Real* column = x + i * stride + min(v * kLanes, last);
      Vec sum = load(column);
      CAPSROUTE_UNROLL for (int n = 1; n < rows.kValue; n++) sum += load(column + n * stride);
      if (!is_first) sum += sums[v];
      if (is_last) store(to + min(v * kLanes, last), sum);
      else sums[v] = sum;
    }
  });
}

// Narrow rows that lie side by side are taken a group at a time, as one wide row, which is then folded in halves.
template <class Real> CAPSROUTE_INLINE void add_rows(float* to, const Real* x, Index count, Index width, Index stride) {
  if (kHasMasks && width <= kLanes && count <= 24) {
    Vec even{}, odd = count % 2 ? load_some(x + (count - 1) * stride, width) : Vec{};
    for (Index i = 1; i < count; i += 2) {
      even += load_some(x + (i - 1) * stride, width);
      odd += load_some(x + i * stride, width);
    }
    return store_some(to, even + odd, width);
  }
  if (stride == width && width <= 4 && width != 3 && count * width >= 2 * kLanes) {  // Each lane keeps its column.
    const Index size = count * width;
    Vec even{}, odd{};
    Index k = 0;
    for (; k + 2 * kLanes <= size; k += 2 * kLanes) even += load(x + k), odd += load(x + k + kLanes);
    for (; k < size; k += kLanes) even += load_some(x + k, size - k);
    const Vec sums = fold_lanes<4>(even + odd);
    if (width == 4) return store_quad(to, Quad{sums[0], sums[1], sums[2], sums[3]});
    to[0] = sums[0] + sums[2];
    to[width - 1] = (width == 1 ? to[0] : 0) + (sums[1] + sums[3]);
    return;
  }
  Index group = 1;
  while (stride == width && group * width < kFewColumns / 2 && 8 * group <= count) group *= 2;
  if (width >= kLanes && group == 1) return add_wide_rows(to, x, count, width, stride);
  const Index grouped = group * width < kLanes ? 0 : count / group * group;
  float sums[kFewColumns];
  if (grouped) add_wide_rows(sums, x, count / group, group * width, group * width);
  for (Index half = group * width / 2; half >= width && grouped; half /= 2)
    for (Index k = 0; k < half; k++) sums[k] += sums[half + k];
  for (Index d = 0; d < width; d++) {
    float sum = grouped ? sums[d] : 0;
    for (Index i = grouped; i < count; i++) sum += to_float(x[i * stride + d]);
    to[d] = sum;
  }
}

// Each thread adds up a run of each sample's rows, which memory gives faster than some of every row's columns.
inline void sum_in_runs(const Array& x, float* out, Index runs) {
  const Index B = x.sizes[0], count = x.sizes[1], width = x.sizes[2];
  float* const partials = of_this_thread<Partials>().sums;
  in_parallel(runs, int(runs), [&](Index run, int) {
    const Index begin = run * count / runs, end = (run + 1) * count / runs;
    with_numbers(x.numbers, x.is_bfloat16, x.is_float16, [&](auto* first) {
      for (Index b = 0; b < B; b++)
        add_rows(partials + (b * runs + run) * width, first + b * x.strides[0] + begin * x.strides[1], end - begin,
                 width, x.strides[1]);
    });
  });
  for (Index b = 0; b < B; b++) add_rows(out + b * width, partials + b * runs * width, runs, width, width);
}

inline void sum_inputs(const Array& x, float* out, int threads) {
  const Index B = x.sizes[0], count = x.sizes[1], width = x.sizes[2];
  if (B * width == 0) return;
  if (count == 1 && B > 1 && x.strides[0] == width)
    return sum_inputs({x.numbers, x.is_bfloat16, {1, 1, B * width}, {0, B * width, 1}, x.is_float16}, out, threads);
  if (B * count * width <= 4 * kNumbersForATask) threads = 1;
  const bool has_long_runs = threads > 1 && count >= 16 * threads && B * threads * width <= Partials::kFloats;
  if (B % threads && B < 4 * threads && has_long_runs && width <= kMostColumns) return sum_in_runs(x, out, threads);
  const bool shares_columns = B % threads && B < 2 * threads && width > threads * kFewColumns;
  const Index parts = round_up(ceil_div(width, kMostColumns), shares_columns ? threads : 1);
  const Index each = ceil_div(kNumbersForATask * parts, (count + 4) * width);
  in_parallel(ceil_div(B * parts, each), threads, [&](Index task, int) {
    with_numbers(x.numbers, x.is_bfloat16, x.is_float16, [&](auto* first) {
      for (Index n = task * each; n < min(B * parts, (task + 1) * each); n++) {
        Index b = n, begin = 0, end = width;
        if (parts > 1) b = n / parts, begin = n % parts * width / parts, end = (n % parts + 1) * width / parts;
        add_rows(out + b * width + begin, first + b * x.strides[0] + begin, count, end - begin, x.strides[1]);
      }
    });
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration
