// C = A B^T as dot products of rows, which suits few rows of A and needs no packing.
#pragma once

#include "matrix.h"
#include "terms.h"

namespace capsroute::CAPSROUTE_ISA {

constexpr int kDotRows = (kRegisters - 1) / 5;

// Meanwhile it fetches rows of `upcoming`, since B seldom comes from nearer than L3. A block of one or two rows has few
// others to share the four with.
template <int rows, class B, class Real>
CAPSROUTE_INLINE void dot_block(const float* const* a, const B* const* b, const Real* const* upcoming, Index lanes,
                                float* const* c, Index column) {
  Vec sums[rows][4] = {};
  Index k = 0;
  do {
    CAPSROUTE_UNROLL for (int j = 0; j < (rows > 2 ? 1 : 4); j++) {
      __builtin_prefetch(upcoming[j] + k * (1 + kPairsTerms));
      if constexpr (kPairsTerms) __builtin_prefetch(upcoming[j] + 2 * k + kLanes);
    }
    Vec x[rows];
    CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) x[i] = load(a[i] + k);
    CAPSROUTE_UNROLL for (int j = 0; j < 4; j++) {
      const Vec y = load_once(b[j] + k);
      CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) sums[i][j] = multiply_add(x[i], y, sums[i][j]);
    }
  } while ((k += kLanes) < lanes);
  CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) { *reinterpret_cast<Quad*>(c[i] + column) = sum_lanes(sums[i]); }
}

// B has `known` rows, of which those past `columns` are only fetched.
template <class Real>
CAPSROUTE_NOINLINE void dot_listed(Index rows, Index columns, Index known, Index width, const float* const* a,
                                   const Real* const* b, float* const* c, float* paired) {
  const Index lanes = round_up(lanes_for(width), kLanes);
  for (Index column = 0; column < columns; column += 4) {
    const Real* right[8];  // these four rows, and the next four
    for (int j = 0; j < 8; j++) right[j] = b[min(column + j, known - 1)];
    const float* pairs[4];
    for (int j = 0; j < 4 && kPairsTerms; j++) {
      pair_row(paired + j * lanes, right[j], width);
      pairs[j] = paired + j * lanes;
    }
    unsigned block = 0;
    for_row_blocks<kDotRows>(rows, [&](Index row, auto count) {
      const Real* const* upcoming = right + 4 + (count.kValue > 2 ? block++ % 4 : 0);
      if constexpr (kPairsTerms) dot_block<count.kValue>(a + row, pairs, upcoming, lanes, c + row, column);
      else dot_block<count.kValue>(a + row, right, upcoming, lanes, c + row, column);
    });
  }
}

constexpr Index kMostRows = 96, kMostColumns = 256, kPairedFloats = kPairsTerms ? 26 << 10 : 1;

// Not on the stack, which a thread of a server may have little of.
inline float* paired_terms() {
  alignas(64) static thread_local float buffer[kPairedFloats];
  return kPairsTerms ? buffer : nullptr;
}

// Calls body(first, count, those rows of A as lanes), and leaves `spare` rows at the start of `paired`.
template <class A, class Body> void for_lanes_of(A a, Index rows, Index terms, float* paired, Index spare, Body body) {
  const Index lanes = round_up(lanes_for(terms), kLanes), stride = lanes + kLanes;
  const Index most = kPairsTerms ? min(kMostRows, kPairedFloats / stride - spare) : kMostRows;
  for_chunks(rows, most, [&](Index first, Index count) {
    RowList<const float, kMostRows> left(a, first, count);
    for (Index i = 0; i < count && kPairsTerms; i++) {
      float* to = paired + (spare + i) * stride;
      pair_row(to, left.rows[i], terms);
      left.rows[i] = to;
    }
    body(first, count, left.rows);
  });
}

// c(i)[j] = a(i) . b(j). Columns are written four at a time, so up to three past the last.
template <class A, class B, class C> void dot_products(Index rows, Index columns, Index width, A a, B b, C c) {
  float* paired = paired_terms();
  for_lanes_of(a, rows, width, paired, 4, [&](Index row, Index count, const float* const* left) {
    for (Index column = 0; column < columns; column += kMostColumns) {
      const Index known = min(kMostColumns + 4, columns - column);
      const RowList<const ElementOf<B>, kMostColumns + 4> right(b, column, known);
      const RowList<float, kMostRows> results(part_of(c, 0, column), row, count);
      dot_listed(count, min(kMostColumns, known), known, width, left, right.rows, results.rows, paired);
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA
