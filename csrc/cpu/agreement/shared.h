// A capsule layer whose inputs share their matrices, without its votes. With U a sample's capsules,
//     p_j = c_j U      s_j = W_j p_j      q_j = W_j^T a_j      b_j = initial_j + U q_j
// A tile of samples goes through all iterations, so that they share each pass over the weights.
// Without weights, U holds votes that all outputs share, and W_j is the identity.
#pragma once

#include <new>

#include "couplings.h"

namespace capsroute::CAPSROUTE_ISA::agreement::shared {

class Sample : public Couplings {
 public:
  Sample(const Agreement& x, Arena& arena) : Couplings(x, arena, 1) {
    const Index padded = round_up(x.I, kPadding);
    weights = arena.rows(x.d_out ? Terms(x).count() * x.J : 0, padded);
    transposed = arena.rows(is_transposed() ? x.K : 0, padded);
  }

  void start(Index sample) {
    read(sample, false);
    if (!is_transposed() || (x.iterations == 1 && !x.d_out && !is_narrow()) || !reads_inputs()) return;
    for (Index first = 0; first < round_up(n, kPadding); first += kLanes) {
      for (Index k = 0; k < x.features; k += kLanes) {
        Vec block[kLanes];
        CAPSROUTE_UNROLL for (int i = 0; i < kLanes; i++) block[i] = first + i < n ? load(input(first + i) + k) : Vec{};
        transpose(block);
        CAPSROUTE_UNROLL for (int i = 0; i < kLanes; i++) store(transposed(k + i) + first, block[i]);
      }
    }
  }

  // scores(j)[i] = u_i . probes(j)
  void score(Rows probes, Rows scores) const {
    if (is_transposed())
      return multiply(x.J, x.features, round_up(n, kPadding), probes, transposed, scores, Write::kReplace);
    dot_products(x.J, n, x.K, probes, [this](Index i) { return input(i); }, scores);
    for (Index j = 0; j < x.J; j++) fill(scores(j) + n, padded_n - n, 0);
  }

  void weighted_sum(Rows factors, Rows sums) const { weighted_sum(factors, sums, x.J); }
  void weighted_sum(Rows factors, Rows sums, Index rows) const {
    if (is_narrow() && n > 0) dot_products(rows, x.features, padded_n, factors, transposed, sums);
    else multiply(rows, n, x.K, factors, [this](Index i) { return input(i); }, sums, Write::kReplace);
    for (Index j = 0; j < rows && x.features < x.K; j++) fill(sums(j) + x.features, x.K - x.features, 0);
  }

  // p_j = c_j U. It takes the agreements in c.
  void pool(Index r, Rows c, Rows p) const {
    if (!is_even(r)) {
      couple(r, c);
      weigh(c);
      return weighted_sum(c, p);
    }
    couple_evenly(c(0));
    weigh(c, 1);
    weighted_sum(c, p, 1);
    for (Index j = 1; j < x.J; j++) copy(p(j), p(0), x.K);
  }

  // d_u_i = the sum over iterations and outputs of c_ij d_p_j + d_b_ij q_j
  void write_capsule_gradient(Rows vectors) const {
    const ConstRows columns{weights.first, 1};
    const Index terms = Terms(x).count() * x.J;
    if (is_narrow()) {
      weighted_sums(x.features, terms, round_up(n, kPadding), ConstRows{vectors.first, 1}, vectors.stride, weights,
                    transposed, Write::kReplace);
      return with_numbers(x.d_inputs, x.has_bfloat16_inputs, [&](auto* numbers) {
        write_transposed(numbers + b * x.I * x.features, transposed, x.features, 0, padded_n);
      });
    }
    if (copies && terms <= kFewTerms && x.features >= kLanes) {
      return with_numbers(x.d_inputs, x.has_bfloat16_inputs, [&](auto* numbers) {
        const auto d_u = [&](Index i) { return numbers + (b * x.I + present[i]) * x.features; };
        write_sums(n, terms, x.features, columns, weights.stride, vectors, d_u);
      });
    }
    const auto d_u = [this](Index i) { return d_inputs + present[i] * x.K; };
    weighted_sums(n, terms, x.K, columns, weights.stride, vectors, d_u, Write::kReplace);
    write_input_gradients();
  }

  Rows weights;  // J rows for each term

 private:
  // Adding up a vector's lanes for each short dot product costs more than one transposition.
  bool is_transposed() const { return x.K <= (x.J >= 16 ? 128 : x.I >= kPadding ? kPadding : 0); }
  // If so, the sums over the inputs are so many that they too are taken from the transposed capsules.
  bool is_narrow() const { return x.features <= kNarrow && x.I >= 2 * kPadding && x.iterations * x.J >= x.features; }
  Rows transposed;
};

// Each thread gets as many tiles. A tile's samples stay in the cache, unless the weights would not,
// and its scratch stays under 3 MB if one sample's does.
inline Index tiles_of(const Agreement& x) {
  constexpr Index kCachedFloats = 96 << 10;
  const Index weights = !x.weight ? 0 : (x.weight_stride ? x.J : 1) * x.D * x.K;
  const Index sample = (x.I + 1) * (2 * x.K + (x.d_out ? Terms(x).count() + 1 : 1) * x.J);
  const Index fewest = 4 * weights > sample ? 4 : 1;  // to share a pass over weights that are not small
  const Index samples = weights > kCachedFloats ? 32 : weights ? min<Index>(max(kCachedFloats / sample, fewest), 6) : 1;
  const Index fitting = max<Index>(
      8 * kCachedFloats / (sample + (x.d_out ? Terms(x).count() + 1 : 1) * x.J * 2 * (x.K + x.D + kPadding)), 1);
  return min(x.B, round_up(ceil_div(x.B, min(samples, fitting)), x.threads));
}

class Tile {
 public:
  Tile(const Agreement& x, Arena& arena) : x(x), J(x.J), D(x.D), K(x.K), terms(x) {
    const Index most = ceil_div(x.B, tiles_of(x)), rows = x.d_out ? most * terms.count() * J : 0;
    samples = arena.take<Sample>(most);
    for (Index i = 0; i < most; i++) {
      const Sample sample(x, arena);
      if (samples) new (samples + i) Sample(sample);
    }
    scores = arena.rows(2 * J, round_up(x.I, kPadding));
    a = arena.rows(most * J, D);
    s = arena.rows(x.sums ? 0 : most * J, D);
    p = arena.rows(most * J, K);
    q = arena.rows(most * J, K);
    left = arena.rows(rows, D);
    right = arena.rows(rows, K);
    vectors = arena.rows(rows, K);
    slab = arena.take<float>(min(kSlabFloats, rows * K));
  }

  void start(Index tile) {
    first = tile * x.B / tiles_of(x);
    count = (tile + 1) * x.B / tiles_of(x) - first;
    for (Index i = 0; i < count; i++) samples[i].start(first + i);
    if (x.iterations > 1) fill(a.first, count * J * a.stride, 0);
  }

  void forward() const {
    for (Index r = 0; r < x.iterations; r++) {
      const Block sums = x.sums ? kept(x.sums, r, D) : Block{s, J},
                  pooled = x.pooled ? kept(x.pooled, r, K) : Block{p, J};
      const Block probes = x.probes ? kept(x.probes, r, K) : Block{q, J};
      if (r > 0) to_capsules({a, J}, probes);
      for (Index i = 0; i < count; i++) {
        if (r > 0) samples[i].score(probes[i], scores);
        else if (x.probes) fill(probes[i](0), J * K, 0);
        samples[i].pool(r, scores, pooled[i]);
      }
      to_votes(pooled, sums);
      for (Index i = 0; i < count; i++) samples[i].add_bias(sums[i]);
      if (r < terms.last) each_row([&](Index i, Index j) { advance(x, a(i * J + j), sums[i](j)); });
      for (Index i = 0; i < count && r == terms.last; i++) write_output(x, first + i, sums[i]);
    }
  }

  // A term's weights times its `vectors` make d_U, and its `left` times its `right` make d_W:
  // these are d_p, d_s and p for c, and q, a and d_q for d_b.
  void backward(float* d_weight) const {
    for (Index r = 1; r < x.iterations && !x.detach; r++) {
      each_row([&](Index i, Index j) {
        advance(x, a(i * J + j), kept(x.sums, r - 1, D)[i](j));
        copy(term(left, terms.of_logit(r))[i](j), a(i * J + j), D);
        copy(term(vectors, terms.of_logit(r))[i](j), kept(x.probes, r, K)[i](j), K);
      });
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
      for (Index i = 0; i < count; i++) {
        const Sample& sample = samples[i];
        const Rows c = sample.weights.every(t * J);
        const Rows d_b = terms.has_logit(r) ? sample.weights.every(terms.of_logit(r) * J) : scores.every(J);
        sample.bias_backward(d_s[i]);
        if (r > 0) sample.score(kept(x.probes, r, K)[i], c);
        sample.couple(r, c);
        if (terms.has_logit(r) || sample.wants_gradients()) {
          sample.score(d_p[i], scores);
          sample.couple_backward(r, c, scores, d_b);
        }
        if (terms.has_logit(r)) sample.weighted_sum(d_b, term(right, terms.of_logit(r))[i]);
        sample.weigh(c);
      }
      if (terms.has_logit(r)) {
        const Block d_a = term(left, terms.of_coupling(r - 1));  // The next d_s will replace it.
        to_votes(term(right, terms.of_logit(r)), d_a);
        each_row([&](Index i, Index j) { (x.accumulate ? add : copy)(d_v(i * J + j), d_a[i](j), D); });
      }
    }
    for (Index i = 0; i < count; i++) {
      samples[i].write_capsule_gradient(term(vectors, 0)[i]);
      samples[i].write_other_gradients();
    }
    const Index matrices = !x.weight ? 0 : x.weight_stride ? J : 1, rows = count * terms.count() * J;
    for (Index j = 0; j < matrices; j++)
      transposed_product(D, rows / matrices, K, left.every(j, matrices), right.every(j, matrices),
                         Rows{d_weight + j * D * K, K}, Write::kAdd, slab);
  }

 private:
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

  template <class Body> void each_row(Body body) const {
    for (Index i = 0; i < count; i++)
      for (Index j = 0; j < J; j++) body(i, j);
  }

  // Calls product(rows, from, W_j, to) for the rows of each output, or of each sample if W is one matrix.
  template <class Product> void for_matrices(Block from, Block to, Product product) const {
    if (!x.weight) return each_row([&](Index i, Index j) { copy(to[i](j), from[i](j), D); });
    if (!x.weight_stride && J > count) {
      for (Index i = 0; i < count; i++) product(J, from[i], ConstRows{x.weight, K}, to[i]);
    } else {
      for (Index j = 0; j < J; j++)
        product(count, from.rows.every(j, from.step), ConstRows{x.weight + j * x.weight_stride, K},
                to.rows.every(j, to.step));
    }
  }

  void to_votes(Block from, Block to) const {
    for_matrices(from, to,
                 [&](Index rows, Rows y, ConstRows W, Rows result) { dot_products(rows, D, K, y, W, result); });
  }

  void to_capsules(Block from, Block to) const {
    for_matrices(from, to, [&](Index rows, Rows y, ConstRows W, Rows result) {
      multiply(rows, D, K, y, W, result, Write::kReplace);
    });
  }

  const Agreement& x;
  const Index J, D, K;
  const Terms terms;
  Sample* samples;
  float* slab;
  Index first = 0, count = 0;
  Rows scores, a, s, p, q, left, right, vectors;
};

inline Index tile_bytes(const Agreement& x) {
  Arena arena;
  Tile(x, arena);
  return arena.bytes;
}

inline Index workspace(const Agreement& x) { return min<Index>(x.threads, x.B) * tile_bytes(x); }

// In backward each thread sums its own run of tiles into its partial of d_weight, so the order is fixed.
inline void run(const Agreement& x) {
  const Index tiles = tiles_of(x), bytes = tile_bytes(x), runs = x.d_out ? min<Index>(x.threads, x.B) : tiles;
  in_parallel(runs, x.threads, [&](Index part, int worker) {
    Arena arena(x.workspace + worker * bytes);
    Tile tile(x, arena);
    float* d_weight = x.d_weight ? x.d_weight + part * (x.weight_stride ? x.J : 1) * x.D * x.K : nullptr;
    for (Index i = part * tiles / runs; i < (part + 1) * tiles / runs; i++) {
      tile.start(i);
      x.d_out ? tile.backward(d_weight) : tile.forward();
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::shared
