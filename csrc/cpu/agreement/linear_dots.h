// The dot products of linear.h, over rows that are not padded.
#pragma once

#include "linear_tiles.h"

namespace capsroute::CAPSROUTE_ISA::agreement::linear {

// c[i][j] += a[i] . b[j]. The last vector overlaps the one before it, and only its new lanes count.
CAPSROUTE_NOINLINE void add_dot_products(Index rows, Index columns, Index width, const float* const* a,
                                         const float* const* b, Rows c) {
  const Index last = max<Index>(width - kLanes, 0), whole = round_up(last, kLanes);
  const IntVec is_new = lane_numbers() >= int(whole - last);
  for (Index column = 0; column < columns; column += 4) {
    const float* right[4];
    for (int j = 0; j < 4; j++) right[j] = b[min(column + j, columns - 1)];
    for_row_blocks<kDotRows>(rows, [&](Index row, auto count) {
      Vec sums[count.kValue][4] = {};
      const auto add_terms = [&](Index k, auto mask) {
        Vec x[count.kValue];
        CAPSROUTE_UNROLL for (int i = 0; i < count.kValue; i++) x[i] = mask(load(a[row + i] + k));
        CAPSROUTE_UNROLL for (int j = 0; j < 4; j++) {
          const Vec y = load_once(right[j] + k);
          CAPSROUTE_UNROLL for (int i = 0; i < count.kValue; i++) sums[i][j] = multiply_add(x[i], y, sums[i][j]);
        }
      };
      add_terms(last, [&](Vec x) { return Vec(IntVec(x) & is_new); });
      for (Index k = 0; k < whole; k += kLanes) add_terms(k, [](Vec x) { return x; });
      CAPSROUTE_UNROLL for (int i = 0; i < count.kValue; i++) {
        store_quad(c(row + i) + column, load_quad(c(row + i) + column) + sum_lanes(sums[i]));
      }
    });
  }
}

constexpr Index kFewRows = 4, kMostStreams = 12;

// The same for a few rows of x, and W where it is. A copy of W would take longer than its product.
template <class Real>
CAPSROUTE_NOINLINE void add_in_place(const Array& x, const Real* numbers, const Array& W, Index first_column,
                                     Index columns, Span span, float* room, Rows c) {
  const Index rows = x.sizes[0], length = span.count, padded = round_up(length, kPadding);
  const Index last = (length - 1) / kLanes * kLanes;
  const Rows a{room, span.inputs * padded};
  with_numbers(x.numbers, x.is_bfloat16, [&](const auto* all) {
    for (Index n = 0; n < rows; n++)
      for (Index i = 0; i < span.inputs; i++)
        widen(a(n) + i * padded, all + n * x.strides[0] + (span.input + i) * x.strides[1] + span.first, length);
  });
  const Real* const start = numbers + first_column * W.strides[0] + span.input * W.strides[1] + span.first;
  const Real* const end = numbers + W.sizes[0] * W.sizes[1] * W.sizes[2];
  const IntVec is_own = lane_numbers() < int(length - last);
  const auto load_last = [=](const Real* p) {
    return kHasMasks || end - p < kLanes ? load_some(p, length - last) : Vec(IntVec(load(p)) & is_own);
  };
  with_constant<kFewRows>(rows, [&, step = W.strides[0], next = W.strides[1]](auto count) {
    constexpr int kColumns = count.kValue * 5 < kRegisters ? 4 : 2;
    for (Index column = 0; column < columns; column += kColumns) {
      Vec sums[count.kValue][4] = {};
      const Real* right[kColumns];
      for (int j = 0; j < kColumns; j++) right[j] = start + min(column + j, columns - 1) * step;
      for (Index i = 0; i < span.inputs; i++) {
        const auto add_terms = [&](Index k, auto read) {
          CAPSROUTE_UNROLL for (int j = 0; j < kColumns; j++) {
            __builtin_prefetch(right[j] + i * next + k + kColumns * step);
            const Vec y = read(right[j] + i * next + k);
            CAPSROUTE_UNROLL for (int n = 0; n < count.kValue; n++) sums[n][j] += load(a(n) + i * padded + k) * y;
          }
        };
        for (Index k = 0; k < last; k += kLanes) add_terms(k, [](const Real* p) { return load_once(p); });
        add_terms(last, load_last);
      }
      CAPSROUTE_UNROLL for (int n = 0; n < count.kValue; n++) {
        store_quad(c(n) + column, load_quad(c(n) + column) + sum_lanes(sums[n]));
      }
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::linear
