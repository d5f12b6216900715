// A layer's products with its weights, for a call that makes its votes or has only one iteration:
//     y_bi = W_i x_bi        d_x_bi = W_i^T d_y_bi        d_W_i = sum_b d_y_bi x_bi^T
// If y has no stride over the inputs, it is their sum. Operands of any width are read as they are, in float32 or
// bfloat16, a block at a time. The order of a sum depends only on the sizes and the number of threads.
// Where a lane holds two terms, the operands are rounded to bfloat16.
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

// c[i][j] += a[i] . b[j]. The last vector overlaps the one before it, and only its new lanes count.
CAPSROUTE_NOINLINE void add_dot_products(Index rows, Index columns, Index width, const float* const* a,
                                         const float* const* b, Rows c) {
  const Index last = max<Index>(width - kLanes, 0), whole = round_up(last, kLanes);
  IntVec is_new;
  for (int lane = 0; lane < kLanes; lane++) is_new[lane] = last + lane >= whole ? -1 : 0;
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
  IntVec is_own;
  for (int lane = 0; lane < kLanes; lane++) is_own[lane] = last + lane < length ? -1 : 0;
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

// Dot products need no transposed copy of W, but each ends in a sum across lanes. This counts both in cycles.
inline bool prefers_dots(Index B, Index M, Index terms) {
  const double each = M < 32 ? 0.6 : 0.75;  // A narrow panel too is bound by its loads.
  const double by_dots = B * round_up(M, 4) * (each * ceil_div(terms, kLanes) + 2.5 * ceil_div(terms, kWidestSpan));
  return by_dots < round_up(M, kPadding) * terms * (0.53 * B + 6.0 * ceil_div(B, kTileRows)) / kLanes;
}

// Whether a span of several inputs' columns of x is worth its copy, for a product of so many rows.
inline bool joins_inputs(Index rows, const Array& x) { return x.is_bfloat16 || x.sizes[2] < (rows > 4 ? 128 : 32); }

// x is [B, I, K], W is [M, I, K] and y is [B, I, M].
inline void forward(const Array& x, const Array& W, const Array& y, int threads) {
  const Index B = x.sizes[0], I = x.sizes[1], K = x.sizes[2], M = W.sizes[0];
  if (B == 0) return;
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
  // Here the terms of a pair lie in different rows. Pairing them pays only where each is used often.
  if constexpr (kPairsTerms)
    if (terms > kFewTerms && min(height, terms) < 24)
      return avx512::kernels.linear_gradient(d_y, other, out, transposes, threads);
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
