// Between rows of any width, in float32 or bfloat16, and a row of floats for each of their columns.
#pragma once

#include "matrix.h"

namespace capsroute::CAPSROUTE_ISA {

// Calls body(Constant<columns>) with a power of two that covers a width under kLanes, or else with kLanes.
// The compiler drops the shuffles that only the other columns need.
template <int columns = kLanes, class Body> CAPSROUTE_INLINE void with_columns(Index width, Body body) {
  if constexpr (columns > 2)
    if (2 * width <= columns) return with_columns<columns / 2>(width, body);
  body(Constant<columns>{});
}

// to(k)[i] = row(i)[k] for the whole vectors of i from `begin` to `end`, and 0 from row `count` on.
// The rows lie in rising order, and a narrow one is read on into what follows it, but not past the last.
template <class Row> void read_transposed(Rows to, Index width, Index begin, Index end, Index count, Row row) {
  with_columns(width, [=](auto columns) {
    for (Index i = begin; i < end; i += kLanes) {
      const bool is_whole = i + kLanes <= count && row(count - 1) - row(i + kLanes - 1) + width >= kLanes;
      for (Index next = 0; next < width; next += kLanes) {
        const Index first = min(next, max<Index>(width - kLanes, 0));  // The last columns overlap those before.
        Vec block[kLanes];
        if (is_whole) {
          CAPSROUTE_UNROLL for (int k = 0; k < kLanes; k++) block[k] = load(row(i + k) + first);
        } else {
          CAPSROUTE_UNROLL for (int k = 0; k < kLanes; k++) {
            block[k] = i + k < count ? load_some(row(i + k) + first, width) : Vec{};
          }
        }
        transpose(block);
        CAPSROUTE_UNROLL for (int k = 0; k < columns.kValue; k++) {
          if (k < width) store(to(first + k) + i, block[k]);
        }
      }
    }
  });
}

// The way back, for the rows from `begin` to `end`. If they lie side by side, a narrow one is written as a whole
// vector, whose end the next rows replace.
template <class Row> void write_transposed(Row row, Rows from, Index width, Index begin, Index end) {
  if (begin >= end) return;
  const bool is_dense = row(end - 1) - row(begin) == (end - 1 - begin) * width;
  const Index whole = width >= kLanes ? end : is_dense ? end + 1 - ceil_div(kLanes, width) : 0;
  if (width == 1 && is_dense) return convert(row(begin), from(0) + begin, end - begin);
  for (Index i = begin; i < end; i += kLanes) {
    for (Index next = 0; next < width; next += kLanes) {
      const Index first = min(next, max<Index>(width - kLanes, 0));
      Vec block[kLanes];
      CAPSROUTE_UNROLL for (int k = 0; k < kLanes; k++) block[k] = k < width ? load(from(first + k) + i) : Vec{};
      transpose(block);
      CAPSROUTE_UNROLL for (int k = 0; k < kLanes; k++) {
        if (i + k < whole) store(row(i + k) + first, block[k]);
        else if (i + k < end) store_some(row(i + k), block[k], width);
      }
    }
  }
}

}  // namespace capsroute::CAPSROUTE_ISA
