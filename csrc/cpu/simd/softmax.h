// The coupling of J outputs to n inputs, held as J rows, and its gradient. n is whole vectors.
#pragma once

#include "products.h"

namespace capsroute::CAPSROUTE_ISA {

// c = softmax(b) over the J rows, given each column's max, which a caller may take while it makes b.
template <int vectors>
CAPSROUTE_INLINE void softmax_over_outputs(Index J, Rows b, const Vec (&maxima)[vectors], Rows c) {
  Vec sums[vectors] = {};
  for (Index j = 0; j < J; j++) {
    CAPSROUTE_UNROLL for (int k = 0; k < vectors; k++) {
      const Vec power = exp_nonpositive(load(b(j) + k * kLanes) - maxima[k]);
      store(c(j) + k * kLanes, power);
      sums[k] += power;
    }
  }
  for (Vec& x : sums) x = 1.f / max(x, splat(1));
  for (Index j = 0; j < J; j++) {
    CAPSROUTE_UNROLL for (int k = 0; k < vectors; k++) store(c(j) + k * kLanes, load(c(j) + k * kLanes) * sums[k]);
  }
}

// c = softmax(b) along each row, which is -infinity in its padding. Each step takes many rows, since a short row's
// steps would wait for each other.
inline void softmax_of_rows(Index rows, Index n, Rows b, Rows c) {
  constexpr Index kRows = 32;
  for_chunks(rows, n > 128 ? 4 : kRows, [=](Index first, Index count) {
    float maxima[kRows];
    Vec sums[kRows];
    for (Index k = 0; k < count; k++) {
      Vec largest = splat(kLowest);
      for (Index i = 0; i < n; i += kLanes) largest = max(largest, load(b(first + k) + i));
      maxima[k] = max_lanes(largest);
    }
    for (Index k = 0; k < count; k++) {
      Vec sum{};
      for (Index i = 0; i < n; i += kLanes) {
        const Vec power = exp_nonpositive(load(b(first + k) + i) - maxima[k]);
        store(c(first + k) + i, power);
        sum += power;
      }
      sums[k] = sum;
    }
    for (Index k = 0; k < count; k++) scale(c(first + k), 1 / max(sum_lanes(sums[k]), 1.f), n);
  });
}

// c = softmax(b), where c may be b. A sum is at least 1 unless all its logits are -infinity, and then c is 0.
inline void softmax(Index J, Index n, bool over_outputs, Rows b, Rows c) {
  if (!over_outputs) return softmax_of_rows(J, n, b, c);
  // Several columns at once, because each one's max and sum wait for themselves.
  for_row_blocks<4>(n / kLanes, [=](Index first, auto count) {
    const Rows logits = b.from_column(first * kLanes);
    Vec maxima[count.kValue];
    for (Vec& x : maxima) x = splat(kLowest);
    for (Index j = 0; j < J; j++) {
      CAPSROUTE_UNROLL for (int k = 0; k < count.kValue; k++) maxima[k] = max(maxima[k], load(logits(j) + k * kLanes));
    }
    softmax_over_outputs(J, logits, maxima, c.from_column(first * kLanes));
  });
}

// A row of softmax(0), where the first `present` of the n inputs are there.
inline void even_softmax(Index J, Index present, Index n, bool over_outputs, float* c) {
  fill(c, present, 1.f / float(over_outputs ? J : max<Index>(present, 1)));
  fill(c + present, n - present, 0);
}

// d_b += c * (d_c - sum(c * d_c)), with d_c = scale * d_w.
inline void softmax_backward(Index J, Index n, bool over_outputs, Rows c, float scale, Rows d_w, Rows d_b) {
  const auto add_gradient = [=](Index j, Index i, Vec expected) {
    store(d_b(j) + i, load(d_b(j) + i) + scale * load(c(j) + i) * (load(d_w(j) + i) - expected));
  };
  if (over_outputs) {
    for_row_blocks<4>(n / kLanes, [&](Index first, auto count) {
      Vec expected[count.kValue] = {};
      for (Index j = 0; j < J; j++) {
        CAPSROUTE_UNROLL for (int k = 0; k < count.kValue; k++) {
          expected[k] += load(c(j) + (first + k) * kLanes) * load(d_w(j) + (first + k) * kLanes);
        }
      }
      for (Index j = 0; j < J; j++) {
        CAPSROUTE_UNROLL for (int k = 0; k < count.kValue; k++) add_gradient(j, (first + k) * kLanes, expected[k]);
      }
    });
  } else {
    for (Index j = 0; j < J; j++) {
      const Vec expected = splat(dot(c(j), d_w(j), n));
      for (Index i = 0; i < n; i += kLanes) add_gradient(j, i, expected);
    }
  }
}

}  // namespace capsroute::CAPSROUTE_ISA
