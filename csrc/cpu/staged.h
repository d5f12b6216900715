// A tensor that a kernel cannot use as it is, and the copy that it uses.
#pragma once

#include "parallel.h"

namespace capsroute::CAPSROUTE_ISA {

// Dense matrices [count, rows, width], as the caller has them, and `parts` padded copies for the kernel.
struct Staged {
  void* given;
  bool is_bfloat16;
  Index count, rows, width, padded_rows, padded_width, parts;
  float* copy;

  Index size() const { return count * padded_rows * padded_width; }
  bool differs() const { return is_bfloat16 || parts > 1 || rows < padded_rows || width < padded_width; }

  void read(int threads) const {
    for_rows(threads, [&](auto* numbers, float* row, Index length) {
      numbers ? widen(row, numbers, length) : fill(row, length, 0);
    });
  }

  void write(int threads) const {
    for_rows(threads, [&, step = size()](auto* numbers, float* row, Index length) {
      for (Index part = 1; part < parts && numbers; part++)
        for (Index k = 0; k < length; k++) row[k] += row[part * step + k];
      if (numbers) convert(numbers, row, length);
    });
  }

 private:
  // Calls body(the caller's numbers, or null for padding; the copy's; how many). Unpadded rows are joined.
  template <class Body> void for_rows(int threads, Body body) const {
    constexpr Index kNumbersForATask = 32 << 10;
    const bool is_flat = rows == padded_rows && width == padded_width;
    const Index step = is_flat ? 1024 : padded_width, total = ceil_div(size(), step);
    const Index each = ceil_div(kNumbersForATask, step);
    with_numbers(given, is_bfloat16, [&](auto* numbers) {
      in_parallel(ceil_div(total, each), threads, [&](Index task, int) {
        for (Index n = task * each; n < min(total, (task + 1) * each); n++) {
          const Index matrix = n / padded_rows, row = n % padded_rows;
          if (is_flat) body(numbers + n * step, copy + n * step, min(step, size() - n * step));
          else if (row < rows) body(numbers + (matrix * rows + row) * width, copy + n * step, width);
          else body(decltype(numbers)(nullptr), copy + n * step, step);
        }
      });
    });
  }
};

}  // namespace capsroute::CAPSROUTE_ISA
