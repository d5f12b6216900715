// C = A B and C = A^T B as weighted sums of B's rows, from register-blocked micro-kernels.
// A packed B is cut into panels of a few vectors' width, and each panel lies in one piece.
#pragma once

#include "dot_products.h"

namespace capsroute::CAPSROUTE_ISA {

enum class Write { kReplace, kAdd };

constexpr int kPanelVectors = kRegisters == 32 || kLanes == 4 ? 4 : 2;
constexpr int sum_rows(int vectors) { return min(8, (kRegisters - vectors - 1) / vectors); }
constexpr Index kPanelWidth = kPanelVectors * kLanes;
constexpr Index kMostTerms = 128, kUnpackedTerms = 64, kRowsWorthPacking = 24;

// A's element (i, k) is a[i][k * step]. Meanwhile it fetches a cache line of `upcoming` for each term, or what lies
// `ahead` of each number of B.
template <int rows, int vectors, class B>
CAPSROUTE_INLINE void sum_block(const float* const* a, Index step, Index lanes, B b, float* const* c, Index column,
                                Write write, const float* upcoming, Index ahead = 0) {
  Vec sums[rows][vectors] = {};
  CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) {
    CAPSROUTE_UNROLL for (int j = 0; j < vectors * kLanes; j += kPadding) __builtin_prefetch(c[i] + column + j, 1);
  }
  const auto add_term = [&](Index k, Vec(&to)[rows][vectors]) __attribute__((always_inline)) {
    if (upcoming) __builtin_prefetch(upcoming + k * kPadding, 0, 2);
    const auto* right = b(k);
    CAPSROUTE_UNROLL for (int j = 0; j < vectors * kLanes; j += kPadding) {
      if (ahead) __builtin_prefetch(right + j + ahead, 0, 2);
    }
    Vec y[vectors];
    CAPSROUTE_UNROLL for (int j = 0; j < vectors; j++) y[j] = load_once(right + j * kLanes);
    CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) {
      const Vec x = broadcast(a[i] + k * step);
      CAPSROUTE_UNROLL for (int j = 0; j < vectors; j++) to[i][j] = multiply_add(x, y[j], to[i][j]);
    }
  };
  if constexpr (rows * vectors <= 4) {  // So few sums would wait for each multiply-add in turn.
    Vec odd[rows][vectors] = {};
    for (Index k = 1; k < lanes; k += 2) add_term(k - 1, sums), add_term(k, odd);
    if (lanes % 2) add_term(lanes - 1, sums);
    CAPSROUTE_UNROLL for (int n = 0; n < rows * vectors; n++) sums[n / vectors][n % vectors] +=
        odd[n / vectors][n % vectors];
  } else {
    Index k = 0;
    do add_term(k, sums);
    while (++k < lanes);
  }
  CAPSROUTE_UNROLL for (int i = 0; i < rows; i++) {
    float* out = c[i] + column;
    CAPSROUTE_UNROLL for (int j = 0; j < vectors; j++, out += kLanes) {
      store(out, write == Write::kAdd ? load(out) + sums[i][j] : sums[i][j]);
    }
  }
}

// Calls body(column, Constant<vectors>) for panels of that many vectors, and then for narrower ones.
template <int vectors, class Body> CAPSROUTE_INLINE void for_panels(Index column, Index end, Body body) {
  for (; column + vectors * kLanes <= end; column += vectors * kLanes) body(column, Constant<vectors>{});
  if constexpr (vectors == 4 && kLanes == kPadding)
    if (end - column == 3 * kLanes) return body(column, Constant<3>{});
  if constexpr (vectors * kLanes > kPadding) for_panels<vectors / 2>(column, end, body);
}

// The columns of B from `begin` to `end`. The panel of a column c goes to packed + (c - begin) lanes.
template <class Real> void pack(float* packed, const Real* const* b, Index terms, Index begin, Index end) {
  const Index lanes = lanes_for(terms);
  for_panels<kPanelVectors>(begin, end, [&](Index column, auto vectors) {
    float* to = packed + (column - begin) * lanes;
    for (Index k = 0; k < terms; k++) {  // The processor does not follow so many rows by itself.
      CAPSROUTE_UNROLL for (int j = 0; j < vectors.kValue * kLanes; j += kPadding) {
        __builtin_prefetch(b[k] + column + j + 3 * kPanelWidth, 0, 2);
      }
    }
    for (Index k = 0; k < lanes; k++) {
      CAPSROUTE_UNROLL for (int j = 0; j < vectors.kValue; j++, to += kLanes) {
        store(to, lane_of([&](Index term) { return load(b[term] + column + j * kLanes); }, k, terms));
      }
    }
  });
}

// All rows with one packed panel after another. The next panel is fetched meanwhile.
CAPSROUTE_NOINLINE void sum_packed(Index rows, Index lanes, Index begin, Index end, const float* const* a, Index step,
                                   const float* packed, float* const* c, Write write) {
  for_panels<kPanelVectors>(begin, end, [&](Index column, auto vectors) {
    constexpr Index kWidth = vectors.kValue * kLanes;
    const float* panel = packed + (column - begin) * lanes;
    Index fetched = column + kWidth < end && rows > sum_rows(kPanelVectors) ? 0 : kWidth;
    for_row_blocks<sum_rows(vectors.kValue)>(rows, [&](Index row, auto count) {
      const float* upcoming = panel + (fetched < kWidth ? (kWidth + fetched) * lanes : 0);
      const auto right = [=](Index k) { return panel + k * kWidth; };
      sum_block<count.kValue, vectors.kValue>(a + row, step, lanes, right, c + row, column, write, upcoming);
      fetched += kPadding;
    });
  });
}

// If it is inlined, GCC parks the outer loops' integers in vector registers, and then spills vectors.
template <int rows, int vectors, class Real>
CAPSROUTE_NOINLINE void sum_in_place(const float* const* a, Index step, Index terms, const Real* const* b,
                                     float* const* c, Index column, Write write, Index ahead) {
  sum_block<rows, vectors>(a, step, terms, [=](Index k) { return b[k] + column; }, c, column, write, nullptr, ahead);
}

template <class Real>
CAPSROUTE_NOINLINE void sum_listed(Index rows, Index terms, Index width, const float* const* a, Index step,
                                   const Real* const* b, float* const* c, Write write, Index ahead = 0) {
  if (kPairsTerms || rows >= kRowsWorthPacking) {
    // Rows a power of two apart fall into the same few cache sets; a packed panel stays in L1.
    alignas(64) static thread_local float panel[kMostTerms * kPanelWidth];
    for (Index column = 0; column < width; column += kPanelWidth) {
      const Index end = min(width, column + kPanelWidth);
      pack(panel, b, terms, column, end);
      sum_packed(rows, lanes_for(terms), column, end, a, step, panel, c, write);
    }
    return;
  }
  const auto in_place = [&](Index column, auto vectors) {
    for_row_blocks<sum_rows(vectors.kValue)>(rows, [&](Index row, auto count) {
      sum_in_place<count.kValue, vectors.kValue>(a + row, step, terms, b, c + row, column, write, row ? 0 : ahead);
    });
  };
  if (kPanelVectors < 4 && rows <= sum_rows(4)) for_panels<4>(0, width, in_place);
  else for_panels<kPanelVectors>(0, width, in_place);
}

template <class C> void clear(Index rows, Index width, C c, Write write) {
  for (Index i = 0; i < rows && write == Write::kReplace; i++) fill(c(i), width, 0);
}

// c(i) = sum over k of a(i)[k * step] b(k), or that added to c(i). Paired terms need a step of 1.
template <class A, class B, class C>
void weighted_sums(Index rows, Index terms, Index width, A a, Index step, B b, C c, Write write, Index ahead = 0) {
  if (terms == 0) return clear(rows, width, c, write);
  float* paired = paired_terms();
  for_chunks(terms, rows < kRowsWorthPacking ? kUnpackedTerms : kMostTerms, [&](Index first, Index some) {
    const RowList<const ElementOf<B>, kMostTerms> right(b, first, some);
    const auto columns = part_of(a, 0, first * step);
    for_lanes_of(columns, rows, some, paired, 0, [&](Index row, Index count, const float* const* left) {
      const RowList<float, kMostRows> results(c, row, count);
      sum_listed(count, some, width, left, step, right.rows, results.rows, first ? Write::kAdd : write, ahead);
    });
  });
}

constexpr int kFewTerms = 12;

// With few terms, such sums are bound by writing. So they go straight to rows that are not padded, and may be in
// bfloat16. The last vector overlaps the one before it.
template <class Real>
CAPSROUTE_NOINLINE void write_listed(Index rows, Index terms, Index width, ConstRows a, Index step,
                                     const float* const* b, Real* const* c) {
  with_constant<kFewTerms>(terms, [&](auto count) {
    const RowList<const float, count.kValue> right(Listed<const float>{b}, 0, count.kValue);
    for (Index row = 0; row < rows; row++) {
      Vec x[count.kValue];
      CAPSROUTE_UNROLL for (int k = 0; k < count.kValue; k++) x[k] = splat(a(row)[k * step]);
      Real *const to = c[row], *const upcoming = c[min(row + 2, rows - 1)];
      const auto sum_at = [&](Index column) {
        Vec sum = x[0] * load(right.rows[0] + column);
        CAPSROUTE_UNROLL for (int k = 1; k < count.kValue; k++) sum += x[k] * load(right.rows[k] + column);
        return sum;
      };
      const auto write = [&](Index column) { store(to + column, sum_at(column)); };
      if (width < kLanes) {
        store_some(to, sum_at(0), width);
        continue;
      }
      // With the fewest terms, it is the stores that should not span two cache lines.
      Index column =
          count.kValue > 6 || width < 8 * kLanes ? 0 : -(reinterpret_cast<std::uintptr_t>(to) / sizeof(Real)) % kLanes;
      if (column) write(0);
      for (; column + kPadding <= width; column += kPadding) {
        __builtin_prefetch(upcoming + column, 1);
        CAPSROUTE_UNROLL for (int n = 0; n < kPadding; n += kLanes) write(column + n);
      }
      for (; column < width; column += kLanes) write(min(column, width - kLanes));
    }
  });
}

template <class B, class C> void write_sums(Index rows, Index terms, Index width, ConstRows a, Index step, B b, C c) {
  const RowList<const float, kFewTerms> right(b, 0, terms);
  for_chunks(rows, kMostRows, [&](Index row, Index count) {
    const RowList<ElementOf<C>, kMostRows> results(c, row, count);
    write_listed(count, terms, width, a.every(row), step, right.rows, results.rows);
  });
}

// Whether to fetch a matrix early. The processor reaches a small one in time, and a large one would not stay in L2.
inline bool is_worth_fetching(Index floats) { return 2 << 10 <= floats && floats <= 96 << 10; }

// C = A B, or C += A B. With few rows, it meanwhile fetches the next B, if that lies so far `ahead`.
template <class A, class B, class C>
void multiply(Index rows, Index terms, Index width, A a, B b, C c, Write write, Index ahead = 0) {
  weighted_sums(rows, terms, width, a, 1, b, c, write, ahead);
}

// The same for a B that is packed already.
template <class A, class C>
void multiply_packed(Index rows, Index terms, Index width, A a, const float* packed, C c, Write write) {
  float* paired = paired_terms();
  for_lanes_of(a, rows, terms, paired, 0, [&](Index row, Index count, const float* const* left) {
    const RowList<float, kMostRows> results(c, row, count);
    sum_packed(count, lanes_for(terms), 0, width, left, 1, packed, results.rows, write);
  });
}

constexpr Index kSlabFloats = 48 << 10, kSlabTerms = 192;  // of B, which stay in L2
constexpr Index kBlockRows = 2 * sum_rows(kPanelVectors), kBlockStep = round_up(kBlockRows, kLanes);

// C = A^T B, or C += A^T B, where A and B have `terms` rows, and 16 of A's columns are readable if it has fewer.
// C is large and far from the core, so it is written along its rows. `slab` has kSlabFloats.
template <class A, class B, class C>
void transposed_product(Index rows, Index terms, Index width, A a, B b, C c, Write write, float* slab) {
  if (terms == 0) return clear(rows, width, c, write);
  for_chunks(terms, kSlabTerms, [&](Index first, Index some) {
    const RowList<const float, kSlabTerms> left(a, first, some), right(b, first, some);
    const Index lanes = lanes_for(some), columns = kSlabFloats / lanes / kPanelWidth * kPanelWidth;
    for (Index begin = 0; begin < width; begin += columns) {
      const Index end = min(width, begin + columns);
      pack(slab, right.rows, some, begin, end);
      for (Index row = 0; row < rows; row += kBlockRows) {
        const Index count = min(kBlockRows, rows - row), start = max<Index>(min(row, rows - kBlockStep), 0);
        alignas(64) float block[kSlabTerms * kBlockStep];
        for (Index k = 0; k < lanes; k++)
          for (Index i = 0; i < kBlockStep; i += kLanes)
            store(block + k * kBlockStep + i,
                  lane_of([&](Index term) { return load(left.rows[term] + start + i); }, k, some));
        const RowList<const float, kBlockRows> columns_of_a(ConstRows{block, 1}, row - start, count);
        const RowList<float, kBlockRows> results(c, row, count);
        sum_packed(count, lanes, begin, end, columns_of_a.rows, kBlockStep, slab, results.rows,
                   first ? Write::kAdd : write);
      }
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA
