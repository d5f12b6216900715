// The two matrix products that routing is made of, from register-blocked micro-kernels.
// A matrix is anything that maps a row number to a pointer, so rows are never gathered.
#pragma once

#include "vector.h"

namespace capsroute::CAPSROUTE_ISA {

template <class Float> struct Strided {
  Float* first;
  Index stride;
  Float* operator()(Index row) const { return first + row * stride; }
  // Every `step`th row, from row `start`.
  Strided every(Index start, Index step = 1) const { return {first + start * stride, stride * step}; }
};
using Rows = Strided<float>;
using ConstRows = Strided<const float>;

template <class Float> struct Listed {
  Float* const* rows;
  Float* operator()(Index row) const { return rows[row]; }
};

template <int value> struct Constant { static constexpr int kValue = value; };

// Calls body(Constant<count>) for a count in 1..most that is known only at run time.
template <int most, class Body> CAPSROUTE_INLINE void with_constant(Index count, Body body) {
  if (count == most) body(Constant<most>{});
  else if constexpr (most > 1) with_constant<most - 1>(count, body);
}

// Cuts `end` rows into blocks of at most `most`. The last two share their rows evenly,
// because a very short block has too few sums to hide the latency of a multiply-add.
template <int most, class Body> CAPSROUTE_INLINE void for_row_blocks(Index end, Body body) {
  for (Index begin = 0; begin < end;) {
    const Index left = end - begin;
    const Index count = left >= 2 * most ? most : left > most ? (left + 1) / 2 : left;
    with_constant<most>(count, [&](auto rows) { body(begin, rows); });
    begin += count;
  }
}

// ---- C = A B^T: dot products of rows, which suits few rows of A and needs no packing.

constexpr int kDotRows = (kRegisters - 1) / 5;

// Meanwhile it fetches the row `upcoming`, since B seldom comes from nearer than L3.
template <int rows, class A, class C>
CAPSROUTE_INLINE void dot_block(A a, Index row, const float* const* b, const float* upcoming,
                                Index width, C c, Index column) {
  const float* left[rows];
  Vec sums[rows][4] = {};
  CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) left[i] = a(row + i);
  Index k = 0;
  do {
    __builtin_prefetch(upcoming + k);
    Vec x[rows];
    CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) x[i] = load(left[i] + k);
    CAPSROUTE_UNROLL for (int j = 0; j < 4; j++) {
      const Vec y = load_once(b[j] + k);
      CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) sums[i][j] += x[i] * y;
    }
  } while ((k += kLanes) < width);
  CAPSROUTE_UNROLL for (int i = 0; i < rows; i++)
    *reinterpret_cast<Quad*>(c(row + i) + column) = sum_lanes(sums[i]);
}

// c(i)[j] = a(i) . b(j). Columns are written four at a time, so up to three past the last.
template <class A, class B, class C>
void dot_products(Index rows, Index columns, Index width, A a, B b, C c) {
  for (Index column = 0; column < columns; column += 4) {
    const float* right[8];  // these four rows, and the next four
    for (int j = 0; j < 8; j++) right[j] = b(min(column + j, columns - 1));
    unsigned block = 0;
    for_row_blocks<kDotRows>(rows, [&](Index row, auto count) {
      dot_block<count.kValue>(a, row, right, right[4 + block++ % 4], width, c, column);
    });
  }
}

// ---- C = A B: weighted sums of B's rows. A's element (i, k) is a(i)[k * step].

enum class Write { kReplace, kAdd };

constexpr int sum_rows(int vectors) { return min(6, (kRegisters - vectors - 1) / vectors); }
constexpr Index kPanelFloats = kRegisters == 32 ? 8192 : 4096;
constexpr Index kRowsWorthPacking = 24;
constexpr Index kUnpackedTerms = 64;

template <int rows, int vectors, class A, class B, class C>
CAPSROUTE_INLINE void sum_block(A a, Index step, Index row, Index first_term, Index terms, B b, C c,
                                Index column, Write write) {
  const float* left[rows];
  Vec sums[rows][vectors] = {};
  CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) {
    left[i] = a(row + i) + first_term * step;
    __builtin_prefetch(c(row + i) + column, 1);
  }
  Index k = 0;
  do {
    const float* right = b(k);
    Vec y[vectors];
    CAPSROUTE_UNROLL for (int j = 0; j < vectors; j++) y[j] = load_once(right + j * kLanes);
    CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) {
      const Vec x = splat(left[i][k * step]);
      CAPSROUTE_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += x * y[j];
    }
  } while (++k < terms);
  CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) {
    float* out = c(row + i) + column;
    CAPSROUTE_UNROLL for (int j = 0; j < vectors; j++, out += kLanes)
      store(out, write == Write::kAdd ? load(out) + sums[i][j] : sums[i][j]);
  }
}

// Covers the columns from `column` on with panels `vectors` wide, and the rest with narrower ones.
template <int vectors, class A, class B, class C>
void sum_panels(Index rows, Index first_term, Index terms, Index column, Index width, A a,
                Index step, B b, C c, Write write) {
  constexpr Index kPanelWidth = vectors * kLanes;
  for (; column + kPanelWidth <= width; column += kPanelWidth) {
    const auto in_place = [=](Index k) { return b(first_term + k) + column; };
    // Before each block, it fetches `ahead` more rows of the next panel.
    const auto multiply = [&](auto panel, Index ahead) {
      Index fetched = 0;
      for_row_blocks<sum_rows(vectors)>(rows, [&](Index row, auto count) {
        for (const Index end = min(fetched + ahead, terms); fetched < end; fetched++)
          CAPSROUTE_UNROLL for (int j = 0; j < kPanelWidth; j += kPadding)
            __builtin_prefetch(in_place(fetched) + kPanelWidth + j, 0, 2);
        sum_block<count.kValue, vectors>(a, step, row, first_term, terms, panel, c, column, write);
      });
    };
    if (rows < kRowsWorthPacking) {
      multiply(in_place, 0);
    } else {
      // Rows a power of two apart fall into the same few cache sets; a packed panel stays in L1.
      alignas(64) float panel[kPanelFloats];
      for (Index k = 0; k < terms; k++) {
        const float* source = in_place(k);
        CAPSROUTE_UNROLL for (int j = 0; j < kPanelWidth; j += kLanes)
          store(panel + k * kPanelWidth + j, load(source + j));
      }
      multiply([&](Index k) { return panel + k * kPanelWidth; }, ceil_div(terms * sum_rows(vectors), rows));
    }
  }
  if constexpr (vectors * kLanes > kPadding)
    sum_panels<vectors / 2>(rows, first_term, terms, column, width, a, step, b, c, write);
}

// c(i) = sum over k of a(i)[k * step] b(k), or that added to c(i).
template <class A, class B, class C>
void weighted_sums(Index rows, Index terms, Index width, A a, Index step, B b, C c, Write write) {
  constexpr int kVectors = kRegisters == 32 ? 4 : 2;
  if (terms == 0 && write == Write::kReplace)
    for (Index i = 0; i < rows; i++) fill(c(i), width, 0);
  if (terms == 0) return;
  const Index most = rows < kRowsWorthPacking ? kUnpackedTerms : kPanelFloats / (kVectors * kLanes);
  const Index chunk = ceil_div(terms, ceil_div(terms, most));
  for (Index first = 0; first < terms; first += chunk, write = Write::kAdd) {
    const Index count = min(chunk, terms - first);
    if (rows <= sum_rows(4)) sum_panels<4>(rows, first, count, 0, width, a, step, b, c, write);
    else sum_panels<kVectors>(rows, first, count, 0, width, a, step, b, c, write);
  }
}

// C = A B, or C += A B.
template <class A, class B, class C>
void multiply(Index rows, Index terms, Index width, A a, B b, C c, Write write) {
  weighted_sums(rows, terms, width, a, 1, b, c, write);
}

// C += A^T B, where A and B have `terms` rows.
template <class B, class C>
void add_transposed_product(Index rows, Index terms, Index width, Rows a, B b, C c) {
  const auto column_of_a = [first = a.first](Index i) { return first + i; };
  weighted_sums(rows, terms, width, column_of_a, a.stride, b, c, Write::kAdd);
}

}  // namespace capsroute::CAPSROUTE_ISA
