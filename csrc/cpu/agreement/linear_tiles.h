// How linear.h cuts a product into tiles, and how it reads and writes their rows.
#pragma once

#include "../parallel.h"
#include "../simd/products.h"

namespace capsroute::CAPSROUTE_ISA::agreement::linear {

constexpr Index kTileFloats = 28 << 10, kTileRows = 192, kWidestSpan = 512;
constexpr Index kPanelTerms = kPanelWidth > kPadding ? 128 : 256;  // A panel stays in L1.

struct Scratch {
  float result[kTileFloats], left[2 * kTileFloats], right[2 * kTileFloats], panel[kPanelTerms * kPanelWidth];
};

// Columns of a matrix [rows, I, K]: some of one input's, or all of several inputs'.
struct Span {
  Index input, inputs, first, count;
  Index width() const { return inputs * count; }
  Index stride() const { return round_up(width(), kPadding) + kPadding; }  // of a copy's rows
};

// All I K columns, in spans of at most `most`.
struct Spans {
  Index I, K, pieces, groups;
  Spans(Index I, Index K, Index most, bool joins)
      : I(I), K(K), pieces(ceil_div(K, most)), groups(joins ? ceil_div(I, max<Index>(most / K, 1)) : I) {}

  Index size() const { return groups * pieces; }
  Span operator[](Index n) const {
    const Index group = n / pieces, input = group * I / groups, step = round_up(ceil_div(K, pieces), kPadding);
    const Index first = min(n % pieces * step, K);
    return {input, (group + 1) * I / groups - input, first, min(step, K - first)};
  }
};

// Copies `count` rows of a span to `room`, `some` numbers at a time, so each input's may run on into what follows.
// It takes a few inputs together, since stores to one cache line are joined, and loads from a few stay in L1.
template <class To, class From, class Some>
CAPSROUTE_NOINLINE void copy_rows(To* room, Index stride, const From* from, const Array& x, Index count, Span span,
                                  Some some) {
  const Index step = x.strides[0], next = x.strides[1], length = span.count;
  for (Index first = 0; first < span.inputs; first += 8) {
    const Index last = min(first + 8, span.inputs);
    for (Index n = 0; n < count; n++) {
      for (Index i = first; i < last; i++) {
        const From* const piece = from + n * step + i * next;
        To* const to = room + n * stride + i * length;
        for (Index k = 0; k < length; k += some) {
          if constexpr (Some{} > 8) __builtin_prefetch(piece + kPadding * step + k, 0, 2);
          if constexpr (sizeof(To) == sizeof(From)) __builtin_memcpy(to + k, piece + k, Some{} * sizeof(To));
          else if constexpr (Some{} == 4) store_quad(to + k, load_quad(piece + k));
          else store(to + k, load(piece + k));
        }
      }
    }
  }
}

// Lists `count` rows of a span, where they are or as copies in `room`. Each is readable up to a multiple of kPadding,
// and if it `needs_zeros`, one that is shorter than a vector is filled up with them. With `pairs`, a lane has two
// neighbouring terms.
template <bool pairs = false>
void list_rows(const float** rows, const Array& x, Index first, Index count, Span span, float* room,
               bool needs_zeros = false) {
  using Term = std::conditional_t<pairs, Bfloat16, float>;
  const Index width = span.width(), stride = span.stride(), size = x.sizes[0] * x.sizes[1] * x.sizes[2];
  if (x.strides[1] == span.count) span = {span.input, 1, 0, width};
  const Index step = x.strides[0], start = first * step + span.input * x.strides[1] + span.first;
  const Index last = start + (count - 1) * step + (span.inputs - 1) * x.strides[1];
  const bool stays = !pairs && span.inputs == 1 && !x.is_bfloat16 && (width >= kLanes || !needs_zeros);
  const bool may_run_on = (width >= kLanes || !needs_zeros || pairs) && last + span.count + 2 * kPadding <= size;
  if (stays && may_run_on) {
    for (Index n = 0; n < count; n++) rows[n] = static_cast<const float*>(x.numbers) + start + n * step;
    return;
  }
  for (Index n = 0; n < count; n++) rows[n] = room + n * stride;
  with_numbers(x.numbers, x.is_bfloat16, [&](const auto* numbers) {
    constexpr Index kEach = 1 + (pairs && sizeof(*numbers) == 2);  // numbers in the place of one float
    Term* const to = reinterpret_cast<Term*>(room);
    const Index apart = stride * (1 + pairs);
    if (may_run_on && !stays) {
      if (span.count <= kLanes / 2) copy_rows(to, apart, numbers + start, x, count, span, Width<4 * kEach>{});
      else copy_rows(to, apart, numbers + start, x, count, span, Width<kLanes * kEach>{});
    }
    for (Index n = 0; n < count && (stays || !may_run_on); n++) {
      if (stays && start + n * step + round_up(width, kPadding) <= size) {
        rows[n] = static_cast<const float*>(x.numbers) + start + n * step;
        continue;
      }
      for (Index i = 0; i < span.inputs; i++)
        convert(to + n * apart + i * span.count, numbers + start + n * step + i * x.strides[1], span.count);
      if (!pairs) __builtin_memset(to + n * apart + width, 0, kPadding * sizeof(float));
    }
    for (Index n = 0; n < count && pairs; n++) __builtin_memset(to + n * apart + width, 0, sizeof(Vec));
  });
  asm volatile("" ::: "memory");  // Pairs are read as floats.
}

inline void write_rows(const Array& y, Index first, Index count, const Span& span, Rows from) {
  with_numbers(y.numbers, y.is_bfloat16, [&](auto* numbers) {
    auto* const start = numbers + first * y.strides[0] + span.input * y.strides[1] + span.first;
    const bool is_one_run = y.strides[1] == span.count;
    const Index step = y.strides[0], length = is_one_run ? span.width() : span.count;
    // A short row is written as a whole vector, whose end the next row replaces.
    const Index overrun = step == length && length < kLanes ? count - ceil_div(kLanes, length) : 0;
    for (Index i = 0; i < (is_one_run ? 1 : span.inputs); i++) {
      auto* const to = start + i * y.strides[1];
      for (Index n = 0; n < overrun; n++) store(to + n * step, load(from(n) + i * length));
      for (Index n = max<Index>(overrun, 0); n < count; n++) convert(to + n * step, from(n) + i * length, length);
    }
  });
}

// A result's tiles: small enough for the scratch, and as many for each thread.
struct Tiles {
  Index rows, columns;  // of one
  int threads;

  Tiles(Index height, Index width, Index terms, Index repeats, Index most_rows, Index most_columns, int all_threads)
      : threads((height + 4) * (width + 4) * (terms + 4) * repeats > 400'000 ? all_threads : 1) {
    for (Index down = ceil_div(height, most_rows), across = 1;;) {
      rows = ceil_div(height, down);
      columns = round_up(ceil_div(width, across), kPadding);
      const Index count = down * across * repeats;
      const bool fits = columns <= most_columns && rows * (columns + 2 * kPadding) <= kTileFloats;
      const bool cuts_rows = rows > columns || columns == kPadding;
      if (fits && (count % threads == 0 || count > 6 * threads || (cuts_rows && rows == 1))) return;
      if (!fits) across = max(across + 1, width / most_columns);
      else (cuts_rows ? down : across)++;
    }
  }
};

}  // namespace capsroute::CAPSROUTE_ISA::agreement::linear
