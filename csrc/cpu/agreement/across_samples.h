// Routing from given votes, for many small problems or narrow votes. A vector's lanes are samples,
// so nothing is padded or summed across lanes. With a_j the sum of the earlier v_j,
//     c_ij = softmax(initial_ij + vote_ij . a_j)        s_j = sum_i c_ij input_weight_i vote_ij
#pragma once

#include "couplings.h"

namespace capsroute::CAPSROUTE_ISA::agreement::across_samples {

constexpr Index kVotesForATask = 2048;  // vectors; fewer would not pay for handing the task out

// kLanes samples, whose votes stay in the cache through all iterations.
class Tile {
 public:
  Tile(const Agreement& x, Arena& arena) : x(x), I(x.I), J(x.J), D(x.D), terms(x) {
    const auto vectors = [&](Index size, bool is_needed = true) { return arena.take<Vec>(is_needed ? size : 0); };
    votes = vectors(I * J * D);
    initial = vectors(I * J, has_initial());
    c = vectors(I * J);
    weights = vectors(I);
    s = vectors(x.iterations * J * D);
    a = vectors(x.iterations * J * D);
    d_s = vectors(J * D);
    d_v = vectors(J * D, x.d_out);
    d_b = vectors(I * J, x.d_out);
    d_votes = vectors(I * J * D, x.d_out);
    d_initial = vectors(I * J, x.d_logits);
    d_weights = vectors(I, x.d_input_weights);
  }

  void run(Index sample) {
    first = sample;
    count = min<Index>(kLanes, x.B - first);
    read();
    x.d_out ? backward() : forward();
  }

 private:
  void forward() const {
    clear(a, J * D);
    for (Index r = 0; r <= terms.last; r++) {
      couple(r);
      for (Index i = 0; i < I && x.input_weights; i++)
        for (Index j = 0; j < J; j++) c[i * J + j] *= weights[i];
      clear(s + r * J * D, J * D);
      add_weighted_votes(s + r * J * D, c);
      if (r < terms.last) add_to_a(r);
    }
    Vec* const last = s + terms.last * J * D;
    if (x.sums) scatter(x.sums, s, x.iterations * J * D);
    for (Index j = 0; j < J && x.squash_output; j++) {
      const Vec factor = squash_factor(dot(last + j * D, last + j * D), x.squash_constant);
      for (Index d = 0; d < D; d++) last[j * D + d] *= factor;
    }
    scatter(x.out, last, J * D);
  }

  // d_vote_ij = the sum over iterations of c_ij input_weight_i d_s_j + d_b_ij a_j
  void backward() const {
    gather(s, x.sums, x.iterations * J * D, x.iterations * J * D);
    clear(a, J * D);
    for (Index r = 0; r < terms.last; r++) add_to_a(r);
    gather(x.squash_output ? d_v : d_s, x.d_out, J * D, J * D);
    if (x.squash_output) through_squash(terms.last);
    clear(d_v, J * D);  // Every later a holds an iteration's v, so d_v = sum of d_a.
    clear(d_votes, I * J * D);
    clear(d_initial, x.d_logits ? I * J : 0);
    clear(d_weights, x.d_input_weights ? I : 0);
    for (Index r = terms.last; r >= terms.first; r--) {
      couple(r);
      const bool has_logit = terms.has_logit(r);
      if (has_logit || x.d_logits || x.d_input_weights) couple_backward();
      for (Index i = 0; i < I; i++) {
        for (Index j = 0; j < J; j++) {
          const Vec w = c[i * J + j] * weights[i], by_a = has_logit ? d_b[i * J + j] : Vec{};
          const Vec *d_s_j = d_s + j * D, *a_j = a + (r * J + j) * D;
          Vec* d_vote = d_votes + (i * J + j) * D;
          for (Index d = 0, width = D; d < width; d++) d_vote[d] += w * d_s_j[d] + by_a * a_j[d];
        }
      }
      if (!has_logit) break;
      add_weighted_votes(d_v, d_b);
      through_squash(r - 1);
    }
    clear_masked(d_votes);
    scatter(x.d_inputs, d_votes, I * J * D);
    if (x.d_logits) scatter(x.d_logits, d_initial, I * J);
    if (x.d_input_weights) scatter(x.d_input_weights, d_weights, I);
  }

  // c = softmax(initial + vote . a), without the inputs' weights.
  void couple(Index r) const {
    if (r == 0 && !has_initial()) {
      for (Index pair = 0; pair < I * J; pair++) c[pair] = splat(1.f / float(x.softmax_over_outputs ? J : I));
      return;
    }
    r ? dot_with_votes(c, a + r * J * D) : clear(c, I * J);
    for (Index pair = 0; pair < I * J && has_initial(); pair++) c[pair] += initial[pair];
    for_softmaxes([&](Index start, Index size, Index step) {
      Vec b_max = splat(kLowest);
      for (Index k = 0; k < size; k++) b_max = max(b_max, c[start + k * step]);
      const Rows b{reinterpret_cast<float*>(c + start), step * kLanes};
      softmax_over_outputs<1>(size, b, {b_max}, b);
    });
  }

  // d_b = c (d_c - sum(c d_c)), with d_c = input_weight (vote . d_s).
  void couple_backward() const {
    dot_with_votes(d_b, d_s);
    for (Index i = 0; i < I && x.input_weights; i++) {
      for (Index pair = i * J; pair < (i + 1) * J; pair++) {
        if (x.d_input_weights) d_weights[i] += c[pair] * d_b[pair];
        d_b[pair] *= weights[i];
      }
    }
    for_softmaxes([&](Index start, Index size, Index step) {
      Vec expected{};
      for (Index pair = start; pair < start + size * step; pair += step) expected += c[pair] * d_b[pair];
      for (Index pair = start; pair < start + size * step; pair += step) d_b[pair] = c[pair] * (d_b[pair] - expected);
    });
    for (Index pair = 0; pair < I * J && x.d_logits; pair++) d_initial[pair] += d_b[pair];
  }

  // Calls body(first pair, size, step) for each softmax.
  template <class Body> void for_softmaxes(Body body) const {
    for (Index i = 0; i < I && x.softmax_over_outputs; i++) body(i * J, J, 1);
    for (Index j = 0; j < J && !x.softmax_over_outputs; j++) body(j, I, J);
  }

  // to_ij = vote_ij . y_j
  void dot_with_votes(Vec* to, const Vec* y) const {
    const Index width = D, outputs = J;
    for (Index j = 0; j < outputs; j++) {
      for_row_blocks<4>(I, [&](Index i, auto inputs) {
        Vec sums[inputs.kValue] = {};
        const Vec* vote = votes + (i * outputs + j) * width;
        for (Index d = 0; d < width; d++) {
          CAPSROUTE_UNROLL for (int n = 0; n < inputs.kValue; n++) sums[n] +=
              vote[n * outputs * width + d] * y[j * width + d];
        }
        CAPSROUTE_UNROLL for (int n = 0; n < inputs.kValue; n++) to[(i + n) * outputs + j] = sums[n];
      });
    }
  }

  // to_j += sum_i w_ij vote_ij
  void add_weighted_votes(Vec* to, const Vec* w) const {
    const Index width = D, outputs = J, inputs = I;
    for (Index j = 0; j < outputs; j++) {
      for_row_blocks<8>(width, [&](Index d, auto features) {
        Vec sums[features.kValue] = {};
        for (Index pair = j; pair < inputs * outputs; pair += outputs) {
          CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) sums[n] += w[pair] * votes[pair * width + d + n];
        }
        CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) to[j * width + d + n] += sums[n];
      });
    }
  }

  // The next iteration's a is this one's plus squash(s).
  void add_to_a(Index r) const {
    for (Index start = r * J * D; start < (r + 1) * J * D; start += D) {
      const Vec factor = squash_factor(dot(s + start, s + start), x.squash_constant);
      for (Index k = start; k < start + D; k++) a[k + J * D] = a[k] + factor * s[k];
    }
  }

  // Iteration r's d_s, from d_v.
  void through_squash(Index r) const {
    for (Index j = 0; j < J; j++) {
      const Vec* s_j = s + (r * J + j) * D;
      const Vec squares = dot(s_j, s_j), factor = squash_factor(squares, x.squash_constant);
      const Vec slope = squash_slope(squares, dot(s_j, d_v + j * D), x.squash_constant);
      for (Index d = 0; d < D; d++) d_s[j * D + d] = factor * d_v[j * D + d] + slope * s_j[d];
    }
  }

  Vec dot(const Vec* y, const Vec* z) const {
    Vec sum{};
    for (Index d = 0; d < D; d++) sum += y[d] * z[d];
    return sum;
  }

  // Besides the logits, `initial` holds -infinity for whatever a softmax must leave out.
  bool has_initial() const { return x.logits || x.mask || x.output_mask; }

  void read() const {
    // The votes are read in runs that lie side by side in memory.
    const bool has_vote = x.feature_stride == 1 || D == 1, has_input = has_vote && (x.output_stride == D || J == 1);
    if (has_input && x.input_stride == J * D) gather(votes, x.inputs, x.sample_stride, I * J * D);
    for (Index i = 0; i < I && !(has_input && x.input_stride == J * D); i++) {
      for (Index j = 0; j < (has_input ? 1 : J); j++) {
        const float* vote = x.inputs + i * x.input_stride + j * x.output_stride;
        for (Index d = 0; d < (has_vote ? 1 : D); d++) {
          const Index size = has_input ? J * D : has_vote ? D : 1;
          gather(votes + (i * J + j) * D + d, vote + d * x.feature_stride, x.sample_stride, size);
        }
      }
    }
    for (Index i = 0; i < I && !x.input_weights; i++) weights[i] = splat(1);
    if (x.input_weights) gather(weights, x.input_weights, I, I);
    if (has_initial()) x.logits ? gather(initial, x.logits, x.logit_stride, I * J) : clear(initial, I * J);
    for (Index i = 0; i < I && x.mask; i++) weights[i] = is_set(x.mask, i, I) ? weights[i] : Vec{};
    for_masks([&](Index pair, IntVec is_present) { initial[pair] = is_present ? initial[pair] : splat(-kInfinity); });
    clear_masked(votes);
  }

  // A masked vote may be NaN.
  void clear_masked(Vec* y) const {
    for_masks([&](Index pair, IntVec is_present) {
      for (Index k = pair * D; k < (pair + 1) * D; k++) y[k] = is_present ? y[k] : Vec{};
    });
  }

  // Calls body(pair, which samples have it) for each mask that there is.
  template <class Body> void for_masks(Body body) const {
    for (Index i = 0; i < I && x.mask; i++) {
      const IntVec is_present = is_set(x.mask, i, I);
      for (Index j = 0; j < J; j++) body(i * J + j, is_present);
    }
    for (Index j = 0; j < J && x.output_mask; j++) {
      const IntVec is_present = is_set(x.output_mask, j, J);
      for (Index i = 0; i < I; i++) body(i * J + j, is_present);
    }
  }

  IntVec is_set(const std::uint8_t* mask, Index k, Index size) const {
    IntVec lanes{};
    for (Index b = 0; b < count; b++) lanes[b] = mask[(first + b) * size + k] ? -1 : 0;
    return lanes;
  }

  static void clear(Vec* y, Index size) {
    for (Index k = 0; k < size; k++) y[k] = Vec{};
  }

  // `size` neighbouring numbers of each sample. Lanes past the last sample repeat it.
  void gather(Vec* to, const float* from, Index stride, Index size) const {
    const auto sample = [&](Index b) { return from + (first + min(b, count - 1)) * stride; };
    if (stride == 1 && size == 1 && count == kLanes) return void(*to = load(sample(0)));
    for (Index k = 0; k < size && size < kLanes; k++)
      for (Index b = 0; b < kLanes; b++) to[k][b] = sample(b)[k];
    for (Index next = 0; next < size && size >= kLanes; next += kLanes) {
      const Index start = min(next, size - kLanes);
      Vec block[kLanes];
      CAPSROUTE_UNROLL for (int b = 0; b < kLanes; b++) block[b] = load(sample(b) + start);
      transpose(block);
      CAPSROUTE_UNROLL for (int k = 0; k < kLanes; k++) to[start + k] = block[k];
    }
  }

  // Into a dense [B, size].
  void scatter(float* to, const Vec* from, Index size) const {
    to += first * size;
    for (Index k = 0; k < size && size < kLanes; k++)
      for (Index b = 0; b < count; b++) to[b * size + k] = from[k][b];
    for (Index next = 0; next < size && size >= kLanes; next += kLanes) {
      const Index start = min(next, size - kLanes);
      Vec block[kLanes];
      CAPSROUTE_UNROLL for (int k = 0; k < kLanes; k++) block[k] = from[start + k];
      transpose(block);
      CAPSROUTE_UNROLL for (int b = 0; b < kLanes; b++) {
        if (b < count) store(to + b * size + start, block[b]);
      }
    }
  }

  const Agreement& x;
  const Index I, J, D;
  const Terms terms;
  Index first = 0, count = 0;
  Vec *votes, *initial, *c, *weights;
  Vec *s, *a;  // for each iteration
  Vec *d_s, *d_v, *d_b, *d_votes, *d_initial, *d_weights;
};

inline Index tile_bytes(const Agreement& x) {
  Arena arena;
  Tile(x, arena);
  return arena.bytes;
}

inline Index workspace(const Agreement& x) { return min<Index>(x.threads, ceil_div(x.B, kLanes)) * tile_bytes(x); }

inline void run(const Agreement& x) {
  const Index samples = kLanes * ceil_div(kVotesForATask, (x.I + 1) * x.J * x.D), bytes = tile_bytes(x);
  in_parallel(ceil_div(x.B, samples), x.threads, [&](Index task, int worker) {
    Arena arena(x.workspace + worker * bytes);
    Tile tile(x, arena);
    for (Index first = task * samples; first < min(x.B, (task + 1) * samples); first += kLanes) tile.run(first);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::across_samples
