// Routing of votes that many outputs share. A vector's lanes are outputs, as they are in the logits, so those are
// never transposed. With V a sample's votes [I, D], and a_j the sum of the earlier v_j,
//     c = softmax(initial + V a^T), along its rows        s^T = V^T c
// All that an output has is held as a column of [D, J]. The tape has each s^T, in the place of `pooled`.
// It takes logits and a mask, but no other optional tensor, and no softmax over the inputs.
#pragma once

#include "couplings.h"

namespace capsroute::CAPSROUTE_ISA::agreement::across_outputs {

inline int splits_of(const Agreement& x) {
  constexpr Index kTermsWorthAThread = 256 << 10;
  return 2 * x.B > x.threads ? 1 : int(min<Index>(x.threads, x.I * x.J * (x.D + 16) / kTermsWorthAThread + 1));
}

// A few inputs, whose rows stay in L1, and one thread's part of a sum over all inputs.
struct Block {
  Index first, count;
  Rows votes, c, d_b, d_votes, d_through_b, partial;
};

class Sample {
 public:
  Sample(const Agreement& x, Arena& arena)
      : x(x), D(x.D), width(round_up(x.J, kPadding)), height(min<Index>(max(2048 / width + 4, D / 2), 64)),
        splits(splits_of(x)), terms(x) {
    const Index rows = splits * height, padded = round_up(D, kPadding), in_backward = x.d_out ? 1 : 0;
    blocks.votes = arena.rows(rows, padded);
    blocks.c = arena.rows(rows, width);
    blocks.d_b = arena.rows(in_backward * rows, width);
    blocks.d_votes = arena.rows(in_backward * rows, padded);
    blocks.d_through_b = arena.rows(in_backward * rows, padded);
    blocks.partial = arena.rows(splits * D, width);
    all_a = arena.rows((x.iterations - 1) * D, width);
    d_v = arena.rows(in_backward * D, width);
    d_s = arena.rows(in_backward * D, width);
    const Index collected = terms.first < terms.last ? in_backward * x.I : 0;
    d_votes = arena.rows(collected, padded);
    d_initial = arena.rows(x.d_logits ? collected : 0, width);
  }

  void forward(Index sample) {
    b = sample;
    const Rows s = blocks.partial;
    for (Index r = 0; r <= terms.last; r++) {
      sum_over_inputs([&](const Block& own, Write write) {
        couple(r, own);
        add_weighted_votes(own, own.c, write);
      });
      for (Index d = 0; d < D && x.pooled; d++) copy(kept(r)(d), s(d), width);
      if (r < terms.last) advance(r, s);
    }
    if (x.squash_output) squash(s, s, {});
    with_numbers(x.out, x.has_bfloat16_result, [&](auto* out) {
      write_transposed([=, D = D, J = x.J, b = b](Index j) { return out + (b * J + j) * D; }, s, D, 0, x.J);
    });
  }

  void backward(Index sample) {
    b = sample;
    for (Index r = 0; r < terms.last; r++) advance(r, kept(r));
    with_numbers(x.d_out, x.has_bfloat16_result, [&](const auto* d_out) {
      read_transposed(d_s, D, 0, width, x.J, [=, D = D, J = x.J, b = b](Index j) { return d_out + (b * J + j) * D; });
    });
    if (x.squash_output) through_squash(terms.last, d_s);
    for (Index r = terms.last; r >= terms.first; r--) {
      sum_over_inputs([&](const Block& own, Write write) { route_backward(r, own, write); });
      if (!terms.has_logit(r)) return;
      // Every later a holds an iteration's v, so d_v is the sum of the later d_a.
      for (Index d = 0; d < D; d++) (x.accumulate && r < terms.last ? add : copy)(d_v(d), blocks.partial(d), width);
      through_squash(r - 1, d_v);
    }
  }

 private:
  Rows kept(Index r) const { return {x.pooled + (b * x.iterations + r) * D * width, width}; }
  Rows a(Index r) const { return all_a.every((r - 1) * D); }

  // Calls body(block, write) for all blocks. What it writes to their `partial` ends up summed in the first.
  template <class Body> void sum_over_inputs(Body body) const {
    const auto run = [&](Index split, int) {
      Block own = blocks;
      for (Rows* rows : {&own.votes, &own.c, &own.d_b, &own.d_votes, &own.d_through_b})
        *rows = rows->every(split * height);
      own.partial = blocks.partial.every(split * D);
      const Index begin = split * x.I / splits, size = (split + 1) * x.I / splits - begin;
      if (size == 0) clear(D, width, own.partial, Write::kReplace);
      for_chunks(size, height, [&](Index offset, Index count) {
        own.first = begin + offset, own.count = count;
        body(own, offset ? Write::kAdd : Write::kReplace);
      });
    };
    splits > 1 ? in_parallel(splits, splits, run) : run(0, 0);
    for (Index row = D; row < splits * D; row++) add(blocks.partial(row % D), blocks.partial(row), width);
  }

  // Reads the votes, and makes c. A masked input, which may hold NaN, gets zeros for both.
  void couple(Index r, const Block& own) const {
    const Index J = x.J, count = own.count, padded = width;
    const Rows c = own.c;
    with_numbers(x.inputs, x.has_bfloat16_inputs, [&, D = D, votes = own.votes, step = x.input_stride](auto* all) {
      all += b * x.sample_stride + own.first * step;
      for (Index k = 0; k < count; k++) widen(votes(k), all + k * step, D);
    });
    with_numbers(x.logits, x.has_bfloat16_logits, [&](auto* all) {
      all += b * x.logit_stride + own.first * J;
      for (Index k = 0; k < count; k++, all += J) {
        Index j = 0;
        for (; j + kLanes <= J; j += kLanes) store(c(k) + j, load(all + j));
        for (; j < padded; j += kLanes) {
          const Vec last = (count - k) * J >= padded ? load(all + j) : load_some(all + j, max<Index>(J - j, 0));
          store(c(k) + j, lane_numbers() < int(J - j) ? last : splat(-kInfinity));
        }
      }
    });
    for (Index k = 0; k < count && (x.mask || !counts_initial(x, r)); k++) {
      if (x.mask && !x.mask[b * x.I + own.first + k]) fill(own.votes(k), D, 0), fill(c(k), J, -kInfinity);
      for (Index j = 0; j < padded; j += kLanes) store(c(k) + j, initial_logit(x, r, load(c(k) + j)));
    }
    if (r > 0) multiply(own.count, D, width, own.votes, a(r), own.c, Write::kAdd);
    softmax_of_rows(own.count, width, own.c, own.c);
  }

  // partial = V^T factors
  void add_weighted_votes(const Block& own, Rows factors, Write write) const {
    weighted_sums(D, own.count, width, ConstRows{own.votes.first, 1}, own.votes.stride, factors, own.partial, write);
  }

  // d_c = V d_s^T        d_b = c (d_c - sum(c d_c))        d_a^T = V^T d_b        d_V = c d_s + d_b a
  void route_backward(Index r, const Block& own, Write write) const {
    const Index padded = round_up(D, kPadding);
    couple(r, own);
    dot_products(own.count, D, width, own.c, d_s, own.d_votes);
    if (terms.has_logit(r) || x.d_logits) {
      multiply(own.count, D, width, own.votes, d_s, own.d_b, Write::kReplace);
      for (Index k = 0; k < own.count; k++) {
        float *const c = own.c(k), *const d_b = own.d_b(k), expected = dot(c, d_b, width);
        for (Index j = 0; j < width; j += kLanes) store(d_b + j, load(c + j) * (load(d_b + j) - expected));
      }
    }
    if (terms.has_logit(r)) {
      add_weighted_votes(own, own.d_b, write);
      dot_products(own.count, D, width, own.d_b, a(r), own.d_through_b);
      for (Index k = 0; k < own.count; k++) add(own.d_votes(k), own.d_through_b(k), padded);
    }
    collect(r, own, own.d_votes, d_votes, D, x.d_inputs, x.has_bfloat16_inputs);
    if (!x.d_logits) return;
    if (!counts_initial(x, r)) clear(own.count, width, own.d_b, Write::kReplace);
    collect(r, own, own.d_b, d_initial, x.J, x.d_logits, x.has_bfloat16_logits);
  }

  // Adds iteration r's part of a gradient to that of the later ones. The sum of all goes to a dense [B, I, size].
  void collect(Index r, const Block& own, Rows part, Rows sums, Index size, float* to, bool is_bfloat16) const {
    for (Index k = 0, i = own.first; k < own.count; k++, i++) {
      if (r < terms.last) add(part(k), sums(i), size);
      if (r > terms.first) copy(sums(i), part(k), size);
      else with_numbers(to, is_bfloat16, [&](auto* all) { convert(all + (b * x.I + i) * size, part(k), size); });
    }
  }

  void advance(Index r, Rows s) const { squash(s, a(r + 1), r > 0 && x.accumulate ? a(r) : Rows{}); }

  // to = squash(s), and any `earlier`
  void squash(Rows s, Rows to, Rows earlier) const {
    for (Index j = 0; j < width; j += kLanes) {
      const Vec factor = squash_factor(dot_columns(s, s, j), x.squash_constant);
      for (Index d = 0; d < D; d++)
        store(to(d) + j, factor * load(s(d) + j) + (earlier.first ? load(earlier(d) + j) : Vec{}));
    }
  }

  void through_squash(Index r, Rows d_y) const {
    const Rows s = kept(r);
    for (Index j = 0; j < width; j += kLanes) {
      const Vec squares = dot_columns(s, s, j), factor = squash_factor(squares, x.squash_constant);
      const Vec slope = squash_slope(squares, dot_columns(s, d_y, j), x.squash_constant);
      for (Index d = 0; d < D; d++) store(d_s(d) + j, factor * load(d_y(d) + j) + slope * load(s(d) + j));
    }
  }

  Vec dot_columns(Rows y, Rows z, Index j) const {
    Vec sums{};
    for (Index d = 0; d < D; d++) sums += load(y(d) + j) * load(z(d) + j);
    return sums;
  }

  const Agreement& x;
  const Index D, width, height;  // J padded, and the inputs of a block
  const int splits;
  const Terms terms;
  Index b = 0;
  Block blocks{};  // of all splits
  Rows all_a, d_v, d_s, d_votes, d_initial;
};

inline int workers_of(const Agreement& x) { return splits_of(x) > 1 ? 1 : int(min<Index>(x.threads, x.B)); }

inline Index sample_bytes(const Agreement& x) {
  Arena arena;
  Sample(x, arena);
  return arena.bytes;
}

inline Index workspace(const Agreement& x) { return workers_of(x) * sample_bytes(x); }

inline void run(const Agreement& x) {
  const Index bytes = sample_bytes(x);
  in_parallel(x.B, workers_of(x), [&](Index b, int worker) {
    Arena arena(x.workspace + worker * bytes);
    Sample sample(x, arena);
    x.d_out ? sample.backward(b) : sample.forward(b);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::across_outputs
