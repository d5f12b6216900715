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

// Narrow rows that lie side by side need only as many vectors as they have columns, rounded up to a power of two.
template <int width> struct Dense {
  static constexpr int kColumns = width > 4 ? 8 : width > 2 ? 4 : width, kRows = kLanes / kColumns;  // in a vector
  struct Pad {
    static constexpr int source(int lane) { return lane / kColumns * width + lane % kColumns; }
  };
  struct Unpad {
    static constexpr int source(int lane) { return (lane / width * kColumns + lane % width) % kLanes; }
  };
};

template <int parity> struct Unzip {
  static constexpr int source(int lane) { return 2 * lane + parity; }
};

// to(k)[i] = from[i width + k] for `count` rows, and then zeros up to a whole vector.
template <class Real> CAPSROUTE_NOINLINE void read_dense(Rows to, const Real* from, Index count, Index width) {
  with_constant<kLanes / 2>(width, [=](auto constant) {
    constexpr int kWidth = constant.kValue, kColumns = Dense<kWidth>::kColumns, kStep = Dense<kWidth>::kRows * kWidth;
    for (Index i = 0; i < count; i += kLanes) {
      const Index left = (count - i) * kWidth;
      Vec x[kColumns], y[kColumns];
      CAPSROUTE_UNROLL for (int n = 0; n < kColumns; n++) {
        const Real* const start = from + i * kWidth + n * kStep;
        const Index some = left - n * kStep;
        x[n] = some >= kLanes ? load(start) : some > 0 ? load_some(start, some) : Vec{};
        x[n] = shuffle<typename Dense<kWidth>::Pad>(x[n], x[n]);
      }
      CAPSROUTE_UNROLL for (int stage = 1; stage < kColumns; stage *= 2) {
        CAPSROUTE_UNROLL for (int n = 0; n < kColumns / 2; n++) {
          y[n] = shuffle<Unzip<0>>(x[2 * n], x[2 * n + 1]);
          y[n + kColumns / 2] = shuffle<Unzip<1>>(x[2 * n], x[2 * n + 1]);
        }
        CAPSROUTE_UNROLL for (int n = 0; n < kColumns; n++) x[n] = y[n];
      }
      CAPSROUTE_UNROLL for (int k = 0; k < kWidth; k++) store(to(k) + i, x[k]);
    }
  });
}

// The way back. What a vector writes past its rows, the next replaces.
template <class Real> CAPSROUTE_NOINLINE void write_dense(Real* to, ConstRows from, Index count, Index width) {
  with_constant<kLanes / 2>(width, [=](auto constant) {
    constexpr int kWidth = constant.kValue, kColumns = Dense<kWidth>::kColumns, kStep = Dense<kWidth>::kRows * kWidth;
    for (Index i = 0; i < count; i += kLanes) {
      const Index left = (count - i) * kWidth;
      Vec x[kColumns] = {};
      CAPSROUTE_UNROLL for (int k = 0; k < kWidth; k++) x[k] = load(from(k) + i);
      zip(x);
      CAPSROUTE_UNROLL for (int n = 0; n < kColumns; n++) {
        Real* const start = to + i * kWidth + n * kStep;
        const Index some = left - n * kStep;
        x[n] = shuffle<typename Dense<kWidth>::Unpad>(x[n], x[n]);
        if (some >= kLanes) store(start, x[n]);
        else if (some > 0) store_some(start, x[n], some);
      }
    }
  });
}

// to(k)[i] = row(i)[k] for the whole vectors of i from `begin` to `end`, and 0 from row `count` on.
// The rows lie in rising order, and a narrow one is read on into what follows it, but not past the last.
template <class Row> void read_transposed(Rows to, Index width, Index begin, Index end, Index count, Row row) {
  const Index last = min(end, count) - 1;
  if (2 * width <= kLanes && begin <= last && row(last) - row(begin) == (last - begin) * width) {
    read_dense(to.from_column(begin), row(begin), last + 1 - begin, width);
    begin = round_up(last + 1, kLanes);
  }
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
  if (is_dense && 2 * width <= kLanes)
    return write_dense(row(begin), {from.first + begin, from.stride}, end - begin, width);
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
