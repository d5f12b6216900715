// A layer's products with its weights, for a call that makes its votes or has only one iteration:
//     y_bi = W_i x_bi        d_x_bi = W_i^T d_y_bi        d_W_i = sum_b d_y_bi x_bi^T
// If y has no stride over the inputs, it is their sum. Operands of any width are read as they are, in float32 or
// bfloat16, a block at a time. The order of a sum depends only on the sizes and the number of threads.
// Where a lane holds two terms, the operands are rounded to bfloat16.
#pragma once

#include "linear_narrow.h"

namespace capsroute::CAPSROUTE_ISA::agreement::linear {

// The panels of B^T, for up to kPanelWidth rows of B. The last row stands in for the padding.
CAPSROUTE_NOINLINE void pack_transposed(float* packed, const float* const* b, Index rows, Index terms) {
  for_panels<kPanelVectors>(0, round_up(rows, kPadding), [&](Index column, auto vectors) {
    constexpr Index kWidth = vectors.kValue * kLanes;
    for (Index c = 0; c < kWidth; c += kLanes) {
      const float* some[kLanes];
      for (int i = 0; i < kLanes; i++) some[i] = b[min(column + c + i, rows - 1)];
      for (Index next = 0; next < terms; next += kLanes) {
        const Index k = min(next, max<Index>(terms - kLanes, 0));
        Vec block[kLanes];
        CAPSROUTE_UNROLL for (int i = 0; i < kLanes; i++) block[i] = load(some[i] + k);
        transpose(block);
        CAPSROUTE_UNROLL for (int i = 0; i < kLanes; i++) {
          if (i < terms) store(packed + column * terms + (k + i) * kWidth + c, block[i]);
        }
      }
    }
  });
}

// Dot products need no transposed copy of W, but each ends in a sum across lanes. This counts both in cycles.
inline bool prefers_dots(Index B, Index M, Index terms) {
  const double each = M < 32 ? 0.6 : 0.75;  // A narrow panel too is bound by its loads.
  const double by_dots = B * round_up(M, 4) * (each * ceil_div(terms, kLanes) + 2.5 * ceil_div(terms, kWidestSpan));
  return by_dots < round_up(M, kPadding) * terms * (0.53 * B + 6.0 * ceil_div(B, kTileRows)) / kLanes;
}

// Whether a span of several inputs' columns of x is worth its copy, for a product of so many rows.
inline bool joins_inputs(Index rows, const Array& x) { return x.is_bfloat16 || x.sizes[2] < (rows > 4 ? 128 : 32); }

// For what gains nothing from pairs of terms.
inline const Kernels& in_float32() {
  if constexpr (kPairsTerms) return avx512::kernels;
  return kernels;
}

// x is [B, I, K], W is [M, I, K] and y is [B, I, M].
inline void forward(const Array& x, const Array& W, const Array& y, int threads) {
  const Index B = x.sizes[0], I = x.sizes[1], K = x.sizes[2], M = W.sizes[0];
  if (B == 0) return;
  if (narrow::suits(y, K))
    return kPairsTerms ? in_float32().linear(x, W, y, threads) : narrow::forward(x, W, y, threads);
  const bool sums = y.strides[1] == 0, in_place = B <= kFewRows;
  const bool by_dots = in_place || prefers_dots(B, M, lanes_for(sums ? I * K : K));
  const Index each = sums ? I : 1, results = I / each;
  const bool has_half_panel = 2 * round_up(M, kPadding) <= kPanelWidth;
  const Index most = by_dots ? kWidestSpan : kPanelTerms * (kPairsTerms || has_half_panel ? 2 : 1);
  const Spans spans(each, K, in_place ? min(most, round_up(kMostStreams * K, kPadding)) : most,
                    in_place || joins_inputs(B, W));
  // For a small sum over many inputs, each thread takes a run of them, so that no operand is read twice.
  const bool has_runs = sums && spans.size() >= 4 * threads && B * M * threads <= Partials::kFloats;
  const Index runs = has_runs && B * M * I * K > 200'000 ? threads : 1;
  float* const partials = runs > 1 ? of_this_thread<Partials>().sums : nullptr;
  const Tiles tiles(B, M, each * K, results * runs, by_dots ? kTileRows / 4 : kTileRows, 2 * kWidestSpan, threads);
  const Index down = ceil_div(B, tiles.rows), across = ceil_div(M, tiles.columns);
  in_parallel(results * runs * down * across, tiles.threads, [&](Index task, int) {
    Scratch& scratch = of_this_thread<Scratch>();
    const Index input = task / (down * across) / runs, run = task / (down * across) % runs;
    const Index begin = run * spans.size() / runs, end = (run + 1) * spans.size() / runs;
    const Index row = task / across % down * tiles.rows;
    const Index column = task % across * tiles.columns;
    const Index rows = min(tiles.rows, B - row), columns = min(tiles.columns, M - column);
    const Rows result{scratch.result, tiles.columns + kPadding};
    if (by_dots) fill(result.first, rows * result.stride, 0);
    for (Index n = begin; n < end; n++) {
      Span span = spans[n];
      span.input += input;
      if (in_place && span.count) {
        with_numbers(W.numbers, W.is_bfloat16, [&](const auto* numbers) {
          add_in_place(rows_of(x, row, rows), numbers, W, column, columns, span, scratch.left, result);
        });
        continue;
      }
      const float *left[kTileRows], *right[kPanelWidth];
      list_rows<kPairsTerms>(left, x, row, rows, span, scratch.left, by_dots);
      for (Index m = 0; m < columns; m += kPanelWidth) {
        const Index some = min(kPanelWidth, columns - m);
        list_rows<kPairsTerms>(right, W, column + m, some, span, scratch.right, by_dots);
        if (by_dots) {
          add_dot_products(rows, some, lanes_for(span.width()), left, right, result.from_column(m));
          continue;
        }
        pack_transposed(scratch.panel, right, some, lanes_for(span.width()));
        const RowList<float, kTileRows> to(result.from_column(m), 0, rows);
        sum_packed(rows, lanes_for(span.width()), 0, round_up(some, kPadding), left, 1, scratch.panel, to.rows,
                   n > begin ? Write::kAdd : Write::kReplace);
      }
    }
    Array to = y;
    if (run) to.numbers = partials + run * B * M;
    write_rows(to, row, rows, {input, 1, column, columns}, result);
  });
  for (Index run = 1; run < runs; run++)
    for (Index k = 0; k < B * M; k++) static_cast<float*>(y.numbers)[k] += partials[run * B * M + k];
}

// d_x from d_y and W; or d_W from d_y and x, for which d_y is read transposed.
inline void gradient(const Array& d_y, const Array& other, const Array& out, bool transposes, int threads) {
  const Index height = out.sizes[0], I = out.sizes[1], K = out.sizes[2], terms = other.sizes[0];
  if (height == 0) return;
  const bool is_narrow = narrow::suits(d_y, K);
  // Here the terms of a pair lie in different rows. Pairing them pays only where each is used often.
  if (kPairsTerms && (is_narrow || (terms > kFewTerms && min(height, terms) < 24)))
    return in_float32().linear_gradient(d_y, other, out, transposes, threads);
  if (is_narrow) return (transposes ? narrow::weight_gradient : narrow::capsule_gradient)(d_y, other, out, threads);
  const bool joins = d_y.strides[1] == 0 && joins_inputs(height, other);
  const Tiles tiles(height, joins ? I * K : K, terms, joins ? 1 : I, kMostRows, kWidestSpan, threads);
  const Spans spans(I, K, tiles.columns, joins);
  const Index down = ceil_div(height, tiles.rows);
  in_parallel(spans.size() * down, tiles.threads, [&](Index task, int) {
    Scratch& scratch = of_this_thread<Scratch>();
    const Span span = spans[task / down];
    const Index row = task % down * tiles.rows, rows = min(tiles.rows, height - row), M = d_y.strides[0];
    const Index width = round_up(span.width(), kPadding);
    const Rows result{scratch.result, span.stride()};
    const float* const factors = static_cast<const float*>(d_y.numbers) + span.input * d_y.strides[1];
    if (terms == 0) fill(result.first, rows * result.stride, 0);
    if (0 < terms && terms <= kFewTerms && span.count >= kLanes) {
      const float* right[kFewTerms];
      list_rows(right, other, 0, terms, span, scratch.right);
      const ConstRows left = transposes ? ConstRows{factors + row, 1} : ConstRows{factors + row * M, M};
      return with_numbers(out.numbers, out.is_bfloat16, [&](auto* numbers) {
        auto* const to = numbers + row * out.strides[0] + span.input * out.strides[1] + span.first;
        const Index runs = out.strides[1] == span.count ? 1 : span.inputs, length = span.width() / runs;
        for (Index i = 0; i < runs; i++)
          write_sums(rows, terms, length, left, transposes ? M : 1, part_of(Listed<const float>{right}, 0, i * length),
                     [=](Index n) { return to + n * out.strides[0] + i * out.strides[1]; });
      });
    }
    for_chunks(terms, min(kMostTerms, 2 * kTileFloats / span.stride()), [&](Index first, Index some) {
      const float* right[kMostTerms];
      list_rows(right, other, first, some, span, scratch.right);
      const Write write = first ? Write::kAdd : Write::kReplace;
      if (!transposes)
        return multiply(rows, some, width, ConstRows{factors + row * M + first, M}, Listed<const float>{right}, result,
                        write);
      // Rows of d_y may lie a power of two apart, and a copy's do not.
      const Rows copy{scratch.left, kMostRows + kPadding};
      for (Index k = 0; k < some; k++) widen(copy(k), factors + (first + k) * M + row, rows);
      for (Index k = 0; k < lanes_for(some) && kPairsTerms; k++)
        for (Index n = 0; n < rows; n += kLanes)
          store(copy(k) + n, lane_of([&](Index term) { return load(copy(term) + n); }, k, some));
      const RowList<const float, kMostRows> left(ConstRows{copy.first, 1}, 0, rows);
      const RowList<float, kMostRows> to(result, 0, rows);
      sum_listed(rows, some, width, left.rows, copy.stride, right, to.rows, write);
    });
    write_rows(out, row, rows, span, result);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::linear
