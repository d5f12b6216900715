// Row-major matrices as the caller has them, read as if each were padded with zeros. A row runs on into the
// next, which does no harm: those numbers meet zeros, or else their results are cleared.
#pragma once

#include "parallel.h"

namespace capsroute::CAPSROUTE_ISA {

template <class Real> struct Unpadded {
  const Real* first;
  Index height, width;
  Index whole_rows;  // The later ones would run past the end, so they are read from `tail`.
  const Real *tail, *zeros;

  const Real* operator()(Index row) const {
    return row >= height ? zeros : row < whole_rows ? first + row * width : tail + (row - whole_rows) * width;
  }
};

// [count, height, width]
class UnpaddedStack {
 public:
  UnpaddedStack() = default;
  UnpaddedStack(const void* stack, bool is_bfloat16, Index count, Index height, Index width, Arena& arena)
      : count(count), height(height), width(width), stack(stack), is_bfloat16(is_bfloat16),
        padded_width(round_up(width, kPadding)), tail_rows(min(count * height, ceil_div(padded_width - width, width))),
        tail(arena.take<float>(tail_rows * width + padded_width)) {}

  // This comes before any `with_matrix`.
  void copy_tail() const {
    if (count == 0) return;
    const Index bytes = is_bfloat16 ? 2 : 4, start = (count * height - tail_rows) * width;
    fill(tail, tail_rows * width + padded_width, 0);
    __builtin_memcpy(tail, static_cast<const char*>(stack) + start * bytes, tail_rows * width * bytes);
  }

  template <class Body> void with_matrix(Index j, Body body) const {
    with_numbers(stack, is_bfloat16, [&](const auto* first) {
      const auto* last = reinterpret_cast<decltype(first)>(tail);
      const Index whole = (count - j) * height - tail_rows, skipped = max<Index>(-whole, 0);
      body(Unpadded<std::decay_t<decltype(*first)>>{first + j * height * width, height, width, whole + skipped,
                                                    last + skipped * width, last + tail_rows * width});
    });
  }

 protected:
  Index count = 0, height = 0, width = 0;

 private:
  const void* stack = nullptr;
  bool is_bfloat16 = false;
  Index padded_width = 0, tail_rows = 0;
  float* tail = nullptr;
};

}  // namespace capsroute::CAPSROUTE_ISA
