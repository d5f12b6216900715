// A matrix is anything that maps a row number to a pointer, so rows are never gathered.
#pragma once

#include <type_traits>

#include "vector.h"

namespace capsroute::CAPSROUTE_ISA {

template <class Float> struct Strided {
  Float* first;
  Index stride;
  Float* operator()(Index row) const { return first + row * stride; }
  // Every `step`th row, from row `start`.
  Strided every(Index start, Index step = 1) const { return {first + start * stride, stride * step}; }
  Strided from_column(Index column) const { return {first + column, stride}; }
};
using Rows = Strided<float>;
using ConstRows = Strided<const float>;

template <class Float> struct Listed {
  Float* const* rows;
  Float* operator()(Index row) const { return rows[row]; }
};

template <class Matrix> using ElementOf = std::remove_pointer_t<decltype(std::declval<Matrix>()(0))>;

// The part of a matrix that starts at this row and column.
template <class Matrix> auto part_of(Matrix x, Index row, Index column) {
  return [=](Index i) { return x(row + i) + column; };
}

inline Array rows_of(Array x, Index first, Index count) {
  x.numbers = static_cast<char*>(x.numbers) + first * x.strides[0] * (x.is_bfloat16 || x.is_float16 ? 2 : 4);
  x.sizes[0] = count;
  return x;
}

// Some rows' addresses. The products work on these, and so are compiled once for all matrices.
template <class Float, Index most> struct RowList {
  Float* rows[most];
  template <class Matrix> RowList(Matrix x, Index first, Index count) {
    for (Index i = 0; i < count; i++) rows[i] = x(first + i);
  }
};

// Calls body(first, count) for equal chunks of at most `most`.
template <class Body> CAPSROUTE_INLINE void for_chunks(Index end, Index most, Body body) {
  const Index chunk = end <= most ? end : ceil_div(end, ceil_div(end, most));
  for (Index first = 0; first < end; first += chunk) body(first, min(chunk, end - first));
}

template <int value> struct Constant {
  static constexpr int kValue = value;
};

// A common size as a constant, so that loops over it unroll.
template <Index value> struct Width {
  constexpr operator Index() const { return value; }
};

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

}  // namespace capsroute::CAPSROUTE_ISA
