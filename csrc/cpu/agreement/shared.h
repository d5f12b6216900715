// A capsule layer whose inputs share their matrices, without its votes. With U a sample's capsules,
//     p_j = c_j U      s_j = W_j p_j      q_j = W_j^T a_j      b_j = initial_j + U q_j
// A tile of samples goes through all iterations, so that they share each pass over the weights.
// Without weights, U holds votes that all outputs share, and W_j is the identity.
#pragma once

#include <new>

#include "../unpadded.h"
#include "capsules.h"

namespace capsroute::CAPSROUTE_ISA::agreement::shared {

inline Index matrices_of(const Agreement& x) { return !x.weight ? 0 : x.weight_stride ? x.J : 1; }

struct Tiling {
  Index tiles;
  int splits = 1;  // Above 1, so many threads share each tile, and each applies the matrices of its own outputs.

  explicit Tiling(const Agreement& x) {
    constexpr Index kCachedFloats = 96 << 10;
    const Index weights = matrices_of(x) * x.D * x.K;
    const Index terms = x.d_out ? Terms(x).count() + 1 : 1;
    const Index sample = (x.I + 1) * (2 * x.K + terms * x.J);
    const Index scratch = sample + terms * x.J * 2 * (x.K + x.D + kPadding);
    // A tile's samples stay in the cache, unless the weights would not, and its scratch stays under 3 MB.
    const Index fewest = 4 * weights > sample ? 4 : 1;  // to share a pass over weights that are not small
    const Index most = weights ? min<Index>(max(kCachedFloats / sample, fewest), 6) : 1;
    const Index cached = weights > kCachedFloats ? 32 : most;
    const Index samples = min(cached, max<Index>(8 * kCachedFloats / scratch, 1));
    tiles = min(x.B, round_up(ceil_div(x.B, samples), x.threads));

    // Threads that took a few samples each would all read all weights, and each would sum its own d_W.
    // But those that share a tile pass its p and q between them, which must be less than the weights.
    const Index height = x.output_features;
    const bool are_large =
        (2 * x.J * height * x.K > kCachedFloats && 2 * x.B <= 3 * height) || weights > 6 * kCachedFloats;
    const bool shares_weights =
        x.weight_stride && x.J >= x.threads && are_large && weights * tiles > x.B * sample && x.B < 12 * tiles;
    const bool shares_sample = 2 * x.B <= x.threads && x.J * (x.I + x.D) * x.K > 4 * kCachedFloats;
    if (!kKeepsThreads || x.threads == 1 || x.B == 0 || !(shares_weights || shares_sample)) return;
    splits = x.threads;
    tiles = ceil_div(x.B, max<Index>((8 * kCachedFloats + weights / 2) / scratch, 1));
  }
};

// If so, W and d_W are the caller's own: not padded, and perhaps in bfloat16.
inline bool shares_tiles(const Agreement& x) { return Tiling(x).splits > 1; }

class Tile {
 public:
  Tile(const Agreement& x, const Tiling& tiling, Arena& arena)
      : x(x), J(x.J), D(x.D), K(x.K), matrices(matrices_of(x)), tiles(tiling.tiles), splits(tiling.splits),
        shares_samples(x.B < splits * tiles), terms(x) {
    const Index most = ceil_div(x.B, tiles), rows = x.d_out ? most * terms.count() * J : 0;
    const bool is_worth_it = shares_samples && J * x.I * K > 64 << 10;
    samples = arena.take<Sample>(most);
    for (Index i = 0; i < most; i++) {
      const Sample sample(x, arena, is_worth_it ? splits : 1);
      if (samples) new (samples + i) Sample(sample);
    }
    all_scores = arena.rows((shares_samples ? 1 : splits) * 2 * J, round_up(x.I, kPadding));
    a = arena.rows(most * J, D);
    s = arena.rows(x.sums ? 0 : most * J, D);
    p = arena.rows(x.sums ? 0 : most * J, K);
    q = arena.rows(x.probes || (x.d_out && !x.detach) ? 0 : most * J, K);
    left = arena.rows(rows, D);
    right = arena.rows(rows, K);
    vectors = arena.rows(rows, K);
    slabs = arena.rows(splits, min(kSlabFloats, rows * K));
    if (splits == 1) return;
    unpadded = {x.weight, x.has_bfloat16_weight, matrices, x.output_features, x.features, arena};
    blocks = arena.rows(x.d_weight ? splits * kBlockHeight : 0, K);
    const bool keeps_floats = x.d_weight && x.has_bfloat16_weight && tiles > 1;
    float_sums = keeps_floats ? arena.take<float>(matrices * x.output_features * x.features) : x.d_weight;
    if (samples) unpadded.copy_tail();
  }

  void start(Index tile) {
    first = tile * x.B / tiles;
    count = (tile + 1) * x.B / tiles - first;
    for_samples([&](Index i, Rows) { samples[i].start(first + i); });
    if (x.iterations > 1) fill(a.first, count * J * a.stride, 0);
  }

  void forward() const {
    for (Index r = 0; r < x.iterations; r++) {
      const Block sums = x.sums ? kept(x.sums, r, D) : Block{s, J},
                  pooled = x.pooled ? kept(x.pooled, r, K) : Block{p, J};
      const Block probes = x.probes ? kept(x.probes, r, K) : Block{q, J};
      if (r > 0) to_capsules({a, J}, probes);
      for_samples([&](Index i, Rows scores) {
        if (r > 0) samples[i].score(probes[i], scores);
        else if (x.probes) fill(probes[i](0), J * K, 0);
        samples[i].pool(r, scores, pooled[i]);
      });
      to_votes(pooled, sums);
      for (Index i = 0; i < count; i++) samples[i].add_bias(sums[i]);
      if (r < terms.last) each_row([&](Index i, Index j) { advance(x, a(i * J + j), sums[i](j)); });
      else for_samples([&](Index i, Rows) { write_output(x, first + i, sums[i]); });
    }
  }

  // A term's weights times its `vectors` make d_U, and its `left` times its `right` make d_W:
  // these are d_p, d_s and p for c, and q, a and d_q for d_b.
  void backward(float* d_weight) const {
    for (Index r = 1; r < x.iterations; r++) {
      each_row([&](Index i, Index j) {
        advance(x, a(i * J + j), kept(x.sums, r - 1, D)[i](j));
        if (!terms.has_logit(r)) return;
        copy(term(left, terms.of_logit(r))[i](j), a(i * J + j), D);
        if (x.probes) copy(probes_of(r)[i](j), kept(x.probes, r, K)[i](j), K);
      });
      if (!x.probes && r >= terms.first) to_capsules({a, J}, probes_of(r));
    }
    const Rows d_v = a;  // Every later a holds an iteration's v, so d_v = sum of d_a.
    fill(d_v.first, count * J * d_v.stride, 0);
    for (Index r = terms.last; r >= terms.first; r--) {
      const Index t = terms.of_coupling(r);
      const Block d_s = term(left, t), d_p = term(vectors, t), sums = kept(x.sums, r, D);
      each_row([&](Index i, Index j) {
        if (r == terms.last) output_backward(x, (first + i) * J + j, sums[i](j), d_s[i](j));
        else squash_backward(d_s[i](j), sums[i](j), d_v(i * J + j), D, x.squash_constant);
        copy(term(right, t)[i](j), kept(x.pooled, r, K)[i](j), K);
      });
      to_capsules(d_s, d_p);
      for_samples([&](Index i, Rows scores) {
        const Sample& sample = samples[i];
        const Rows c = sample.weights.every(t * J);
        const Rows d_b = terms.has_logit(r) ? sample.weights.every(terms.of_logit(r) * J) : scores.every(J);
        sample.bias_backward(d_s[i]);
        if (r > 0) sample.score(probes_of(r)[i], c);
        sample.couple(r, c);
        if (terms.has_logit(r) || sample.wants_gradients()) {
          sample.score(d_p[i], scores);
          sample.couple_backward(r, c, scores, d_b);
        }
        if (terms.has_logit(r)) sample.weighted_sum(d_b, term(right, terms.of_logit(r))[i], J);
        sample.weigh(c);
      });
      if (terms.has_logit(r)) {
        const Block d_a = term(left, terms.of_coupling(r - 1));  // The next d_s will replace it.
        to_votes(term(right, terms.of_logit(r)), d_a);
        each_row([&](Index i, Index j) { (x.accumulate ? add : copy)(d_v(i * J + j), d_a[i](j), D); });
      }
    }
    for_samples([&](Index i, Rows) {
      samples[i].write_capsule_gradient(term(vectors, 0)[i]);
      samples[i].write_other_gradients();
    });
    if (splits > 1)
      return in_parallel(matrices, splits, [&](Index j, int worker) { write_weight_gradient(j, worker); });
    for (Index j = 0; j < matrices; j++)
      outer_products(j, 0, x.output_features, Rows{d_weight + j * D * K, K}, Write::kAdd, 0);
  }

 private:
  static constexpr Index kBlockHeight = 48;

  // J rows for each sample, `step` rows apart.
  struct Block {
    Rows rows;
    Index step;
    Rows operator[](Index i) const { return rows.every(i * step); }
  };

  Block kept(float* tape, Index r, Index width) const {
    return {{tape + (first * x.iterations + r) * J * width, width}, x.iterations * J};
  }
  Block term(Rows rows, Index t) const { return {rows.every(t * J), terms.count() * J}; }

  // Where backward has iteration r's q.
  Block probes_of(Index r) const {
    return terms.has_logit(r) ? term(vectors, terms.of_logit(r)) : x.probes ? kept(x.probes, r, K) : Block{q, J};
  }

  // Calls body(sample, room for its scores). The threads take a sample each, or else share every sample.
  template <class Body> void for_samples(Body body) const {
    if (splits > 1 && !shares_samples)
      return in_parallel(count, splits, [&](Index i, int worker) { body(i, all_scores.every(worker * 2 * J)); });
    for (Index i = 0; i < count; i++) body(i, all_scores);
  }

  template <class Body> void each_row(Body body) const {
    for_runs(J, splits, [&](Index begin, Index some) {
      for (Index i = 0; i < count; i++)
        for (Index j = begin; j < begin + some; j++) body(i, j);
    });
  }

  // Calls product(rows, from, W_j, to) for the rows of each output, or of each sample if W is one matrix.
  template <class Product> void for_matrices(Block from, Block to, Product product) const {
    if (!x.weight) return each_row([&](Index i, Index j) { copy(to[i](j), from[i](j), D); });
    const auto apply = [&](Index rows, Rows y, Index j, Rows result) {
      if (splits == 1) product(rows, y, ConstRows{x.weight + j * x.weight_stride, K}, result);
      else unpadded.with_matrix(j % matrices, [&](auto W) { product(rows, y, W, result); });
    };
    for_runs(J, splits, [&](Index begin, Index some) {
      if (!x.weight_stride && some > count)
        for (Index i = 0; i < count; i++) apply(some, from[i].every(begin), 0, to[i].every(begin));
      else
        for (Index j = begin; j < begin + some; j++)
          apply(count, from.rows.every(j, from.step), j, to.rows.every(j, to.step));
    });
  }

  void to_votes(Block from, Block to) const {
    for_matrices(from, to, [&](Index rows, Rows y, auto W, Rows result) {
      dot_products(rows, x.output_features, K, y, W, result);
      for (Index row = 0; row < rows; row++) clear_padding(result(row), x.output_features);
    });
  }

  void to_capsules(Block from, Block to) const {
    for_matrices(from, to, [&](Index rows, Rows y, auto W, Rows result) {
      multiply(rows, x.output_features, K, y, W, result, Write::kReplace);
      for (Index row = 0; row < rows; row++) clear_padding(result(row), x.features);
    });
  }

  // The tile's part of some rows of d_W_j.
  void outer_products(Index j, Index row, Index rows, Rows to, Write write, int worker) const {
    transposed_product(rows, count * terms.count() * J / matrices, K, left.every(j, matrices).from_column(row),
                       right.every(j, matrices), to, write, slabs(worker));
  }

  // To the caller's d_W_j. It is rounded only after the last tile.
  void write_weight_gradient(Index j, int worker) const {
    const Rows block = blocks.every(worker * kBlockHeight);
    const Index height = x.output_features, width = x.features;
    const bool is_last = first + count == x.B;
    for (Index row = 0; row < height; row += kBlockHeight) {
      const Index rows = min(kBlockHeight, height - row), start = (j * height + row) * width;
      for (Index d = 0; d < rows && first > 0; d++) widen(block(d), float_sums + start + d * width, width);
      outer_products(j, row, rows, block, first > 0 ? Write::kAdd : Write::kReplace, worker);
      with_numbers(is_last ? x.d_weight : float_sums, is_last && x.has_bfloat16_weight, [&](auto* to) {
        for (Index d = 0; d < rows; d++) convert(to + start + d * width, block(d), width);
      });
    }
  }

  const Agreement& x;
  const Index J, D, K, matrices, tiles;
  const int splits;
  const bool shares_samples;
  const Terms terms;
  Sample* samples;
  Index first = 0, count = 0;
  Rows all_scores, a, s, p, q, left, right, vectors, slabs;
  UnpaddedStack unpadded;  // These are for tiles that threads share.
  Rows blocks;
  float* float_sums;
};

inline Index tile_bytes(const Agreement& x) {
  Arena arena;
  Tile(x, Tiling(x), arena);
  return arena.bytes;
}

inline Index workers_of(const Agreement& x) { return shares_tiles(x) ? 1 : min<Index>(x.threads, x.B); }

inline Index workspace(const Agreement& x) { return workers_of(x) * tile_bytes(x); }

// In backward each thread sums its own run of tiles into its partial of d_weight, so the order is fixed.
inline void run(const Agreement& x) {
  const Tiling tiling(x);
  const Index tiles = tiling.tiles, bytes = tile_bytes(x), workers = workers_of(x);
  const Index runs = x.d_out || workers == 1 ? workers : tiles;
  in_parallel(runs, x.threads, [&](Index part, int worker) {
    Arena arena(x.workspace + worker * bytes);
    Tile tile(x, tiling, arena);
    float* d_weight = x.d_weight ? x.d_weight + part * matrices_of(x) * x.D * x.K : nullptr;
    for (Index i = part * tiles / runs; i < (part + 1) * tiles / runs; i++) {
      tile.start(i);
      x.d_out ? tile.backward(d_weight) : tile.forward();
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::shared
