// Routing from given votes, in which each lane of a vector is a sample or an output, so that no sum over inputs or
// features goes across lanes. With a_j the sum of the earlier v_j,
//     c_ij = softmax(initial_ij + vote_ij . a_j)        s_j = bias_j + sum_i c_ij input_weight_i vote_ij
// There is no tape: with so few inputs it would be as large as the votes. Backward routes again.
#pragma once

#include "couplings.h"

namespace capsroute::CAPSROUTE_ISA::agreement {

inline void clear(Vec* y, Index size) {
  for (Index k = 0; k < size; k++) y[k] = Vec{};
}

// kLanes samples or one, whose votes stay in the cache through all iterations. `Given` has their optional tensors.
// If its lanes are outputs, each j stands for kLanes of them, and only a softmax over outputs joins the lanes.
template <class Given> class Tile {
 public:
  Tile(const Agreement& x, Arena& arena)
      : x(x), I(x.I), J(Given::kLanesAreOutputs ? ceil_div(x.J, kLanes) : x.J), D(x.D),
        input_step(x.shares_votes ? D : J * D), output_step(x.shares_votes ? 0 : D), terms(x) {
    const auto vectors = [&](Index size, bool is_needed = true) { return arena.take<Vec>(is_needed ? size : 0); };
    const Index count = x.d_out ? terms.count() : 1;
    factors = vectors(count * I * J);
    directions = vectors(count * J * D, x.d_out);
    s = vectors(x.iterations * J * D);
    a = vectors(J * D);
    d_v = vectors(J * D, x.d_out);
    spare = vectors(I * J, x.input_weights || x.d_logits);
    inverse_norms = vectors(I * J, x.cosine);
    initial = vectors(I * J, has_initial());
    weights = vectors(I, x.input_weights);
    has_output = arena.take<IntVec>(J);
    d_initial = vectors(I * J, x.d_logits);
    d_weights = vectors(I, x.d_input_weights);
    d_bias = vectors(J * D, x.d_bias);
  }

  // `result` gets v. In backward it holds d_out, and d_votes take the place of the votes.
  void run(const Given& tensors, Vec* given_votes, Vec* result) {
    given = &tensors;
    votes = given_votes;
    read();
    route();
    if (x.d_out) return backward(result);
    const Vec* last = s + terms.last * J * D;
    for (Index start = 0; start < J * D; start += D) {
      const Vec factor = x.squash_output ? squash_factor(dot(last + start, last + start), x.squash_constant) : splat(1);
      for (Index k = start, end = start + D; k < end; k++) result[k] = factor * last[k];
    }
  }

  Vec* d_bias;  // Each run adds to it.

 private:
  // Where iteration r's c is. Backward keeps those that have a gradient.
  Vec* couplings(Index r) const { return factors + (x.d_out && r > terms.first ? terms.of_coupling(r) * I * J : 0); }

  void route() const {
    for (Index r = 0; r <= terms.last; r++) {
      Vec *const c = couplings(r), *const sums = s + r * J * D;
      couple(r, c);
      if (x.d_out && terms.has_logit(r))
        for (Index k = 0; k < J * D; k++) directions[terms.of_logit(r) * J * D + k] = a[k];
      for (Index j = 0; j < J && x.bias; j++)
        for (Index k = j * D; k < (j + 1) * D; k++) sums[k] = has_output[j] ? given->bias(k) : Vec{};
      weighted_votes(sums, weighed(c, spare), x.bias);
      for (Index start = 0; start < J * D && r < terms.last; start += D) {
        const Vec factor = squash_factor(dot(sums + start, sums + start), agreeing_constant(x));
        const bool keeps = r > 0 && x.accumulate;
        for (Index k = start, end = start + D; k < end; k++) a[k] = (keeps ? a[k] : Vec{}) + factor * sums[k];
      }
    }
  }

  void backward(const Vec* d_out) const {
    clear(d_initial, x.d_logits ? I * J : 0);
    clear(d_weights, x.d_input_weights ? I : 0);
    for (Index r = terms.last; r >= terms.first; r--) {
      Vec *const c = couplings(r), *const d_s = directions + terms.of_coupling(r) * J * D;
      if (r < terms.last) through_squash(r, d_v, d_s, agreeing_constant(x));
      else if (x.squash_output) through_squash(r, d_out, d_s, x.squash_constant);
      else
        for (Index k = 0; k < J * D; k++) d_s[k] = d_out[k];
      for (Index j = 0; j < J && x.d_bias; j++)
        for (Index k = j * D; k < (j + 1) * D; k++) d_bias[k] += has_output[j] ? d_s[k] : Vec{};
      const bool has_logit = terms.has_logit(r);
      Vec* const d_b = has_logit ? factors + terms.of_logit(r) * I * J : spare;
      if (has_logit || x.d_logits || x.d_input_weights) couple_backward(r, c, d_s, d_b);
      weighed(c, c);
      // Every later a holds an iteration's v, so d_v is the sum of the later d_a.
      if (has_logit) weighted_votes(d_v, d_b, x.accumulate && r < terms.last);
    }
    write_vote_gradient();
    if (x.d_logits) given->write_d_logits(d_initial);
    if (x.d_input_weights) given->write_d_weights(d_weights);
  }

  // d_vote_ij = the sum over iterations of c_ij input_weight_i d_s_j + d_b_ij a_j. A shared vote gets the sum over j.
  void write_vote_gradient() const {
    const Index width = D, outputs = J, pairs = I * J, count = terms.count(), sharers = x.shares_votes ? J : 1;
    for (Index i = 0, pair = 0; i < I; i++) {
      for (Index j = 0; j < outputs; j += sharers, pair += sharers) {
        Vec* const vote = votes + i * input_step + j * width;
        Vec along{};  // A cosine does not change along the vote.
        for (Index t = 1; t < count && x.cosine; t += 2)
          along -= factors[t * pairs + pair] * inverse_norms[pair] * dot(vote, directions + (t * outputs + j) * width);
        for_row_blocks<8>(width, [&](Index d, auto features) {
          Vec sums[features.kValue] = {};
          if (x.cosine) {
            CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) {
              sums[n] = along * (inverse_norms[pair] * vote[d + n]);
            }
          }
          for (Index k = 0; k < sharers; k++) {
            for (Index t = 0; t < count; t++) {
              const Vec w = factors[t * pairs + pair + k], *direction = directions + (t * outputs + j + k) * width + d;
              CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) sums[n] += w * direction[n];
            }
          }
          CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) vote[d + n] = sums[n];
        });
      }
    }
    clear_masked();
  }

  // c = softmax(initial + vote . a), without the inputs' weights.
  void couple(Index r, Vec* c) const {
    const Index pairs = I * J;
    if (r == 0 && !has_initial()) {
      const Vec even = splat(1.f / float(x.softmax_over_outputs ? x.J : I));
      for (Index pair = 0; pair < pairs; pair++) c[pair] = even;
      return;
    }
    r ? dot_with_votes(c, a) : clear(c, pairs);
    for (Index pair = 0; pair < pairs && x.cosine; pair++) c[pair] *= inverse_norms[pair];
    for (Index pair = 0; pair < pairs && has_initial(); pair++) c[pair] += initial_logit(x, r, initial[pair]);
    if (joins_lanes()) {
      for (Index last = J - 1; last < pairs; last += J)
        c[last] = lane_numbers() < int(x.J - (J - 1) * kLanes) ? c[last] : splat(-kInfinity);
      const Rows b{reinterpret_cast<float*>(c), J * kLanes};
      return softmax_of_rows(I, J * kLanes, b, b);
    }
    for_softmaxes([&](Index start, Index size, Index step) {
      Vec b_max = splat(kLowest);
      for (Index k = 0; k < size; k++) b_max = max(b_max, c[start + k * step]);
      const Rows b{reinterpret_cast<float*>(c + start), step * kLanes};
      softmax_over_outputs<1>(size, b, {b_max}, b);
    });
  }

  const Vec* weighed(const Vec* c, Vec* room) const {
    if (!x.input_weights) return c;
    for (Index i = 0; i < I; i++)
      for (Index pair = i * J; pair < (i + 1) * J; pair++) room[pair] = c[pair] * weights[i];
    return room;
  }

  // d_b = c (d_c - sum(c d_c)), with d_c = input_weight (vote . d_s). For a cosine it leaves d_b / |vote|.
  void couple_backward(Index r, const Vec* c, const Vec* d_s, Vec* d_b) const {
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
      if (joins_lanes()) expected = splat(sum_lanes(expected));
      for (Index pair = start; pair < start + size * step; pair += step) d_b[pair] = c[pair] * (d_b[pair] - expected);
    });
    for (Index pair = 0; pair < I * J && x.d_logits && counts_initial(x, r); pair++) d_initial[pair] += d_b[pair];
    for (Index pair = 0; pair < I * J && x.cosine; pair++) d_b[pair] *= inverse_norms[pair];
  }

  bool joins_lanes() const { return Given::kLanesAreOutputs && x.softmax_over_outputs; }

  // Calls body(first pair, size, step) for each softmax.
  template <class Body> void for_softmaxes(Body body) const {
    for (Index i = 0; i < I && x.softmax_over_outputs; i++) body(i * J, J, 1);
    for (Index j = 0; j < J && !x.softmax_over_outputs; j++) body(j, I, J);
  }

  // to_ij = vote_ij . y_j
  void dot_with_votes(Vec* to, const Vec* y) const {
    const Index width = D, outputs = J, step = input_step;
    for_row_blocks<4>(I, [&](Index i, auto inputs) {
      for (Index j = 0; j < outputs; j++) {
        Vec sums[inputs.kValue] = {};
        const Vec* vote = votes + i * step + j * output_step;
        for (Index d = 0; d < width; d++) {
          CAPSROUTE_UNROLL for (int n = 0; n < inputs.kValue; n++) { sums[n] += vote[n * step + d] * y[j * width + d]; }
        }
        CAPSROUTE_UNROLL for (int n = 0; n < inputs.kValue; n++) to[(i + n) * outputs + j] = sums[n];
      }
    });
  }

  // to_j = sum_i w_ij vote_ij, or that added to it.
  void weighted_votes(Vec* to, const Vec* w, bool adds) const {
    const Index width = D, outputs = J, inputs = I, step = input_step;
    for_row_blocks<8>(width, [&](Index d, auto features) {
      for (Index j = 0; j < outputs; j++) {
        Vec sums[features.kValue];
        CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) sums[n] = adds ? to[j * width + d + n] : Vec{};
        const Vec* vote = votes + j * output_step + d;
        for (Index pair = j; pair < inputs * outputs; pair += outputs, vote += step) {
          CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) sums[n] += w[pair] * vote[n];
        }
        CAPSROUTE_UNROLL for (int n = 0; n < features.kValue; n++) to[j * width + d + n] = sums[n];
      }
    });
  }

  void through_squash(Index r, const Vec* d_v, Vec* d_s, float k) const {
    for (Index start = 0; start < J * D; start += D) {
      const Vec* s_j = s + r * J * D + start;
      const Vec squares = dot(s_j, s_j), factor = squash_factor(squares, k);
      const Vec slope = squash_slope(squares, dot(s_j, d_v + start), k);
      for (Index d = 0, width = D; d < width; d++) d_s[start + d] = factor * d_v[start + d] + slope * s_j[d];
    }
  }

  Vec dot(const Vec* y, const Vec* z) const {
    Vec even{}, odd = D % 2 ? y[D - 1] * z[D - 1] : Vec{};
    for (Index d = 1; d < D; d += 2) {
      even += y[d - 1] * z[d - 1];
      odd += y[d] * z[d];
    }
    return even + odd;
  }

  // Besides the logits, `initial` holds -infinity for whatever a softmax must leave out.
  bool has_initial() const { return x.logits || x.mask || x.output_mask; }

  void read() const {
    if (x.input_weights) given->read_weights(weights);
    if (x.logits) given->read_logits(initial);
    else if (has_initial()) clear(initial, I * J);
    for (Index j = 0; j < J && (x.output_mask || x.bias); j++) has_output[j] = given->has_output(j);
    for (Index i = 0; i < I && x.mask && x.input_weights; i++) weights[i] = given->has_input(i) ? weights[i] : Vec{};
    for (Index i = 0; i < I && (x.mask || x.output_mask); i++) {
      const IntVec has_input = given->has_input(i);
      for (Index j = 0; j < J; j++)
        initial[i * J + j] =
            (x.output_mask ? has_input & has_output[j] : has_input) ? initial[i * J + j] : splat(-kInfinity);
    }
    clear_masked();
    for (Index pair = 0; pair < I * J && x.cosine; pair++)
      inverse_norms[pair] = squash_factor(dot(votes + pair * D, votes + pair * D), 0);
  }

  // A masked vote may be NaN.
  void clear_masked() const {
    const auto keep = [&](Vec* y, Index size, IntVec is_present) {
      for (Index k = 0; k < size; k++) y[k] = is_present ? y[k] : Vec{};
    };
    for (Index i = 0; i < I && x.mask; i++) keep(votes + i * input_step, input_step, given->has_input(i));
    for (Index j = 0; j < J && x.output_mask && !x.shares_votes; j++)
      for (Index i = 0; i < I; i++) keep(votes + i * input_step + j * D, D, has_output[j]);
  }

  const Agreement& x;
  const Index I, J, D, input_step, output_step;
  const Terms terms;
  const Given* given;
  Vec *votes, *initial, *weights, *inverse_norms, *spare;
  IntVec* has_output;
  Vec *factors, *directions;  // for each of the terms: c and d_s, or d_b and a
  Vec* s;                     // for each iteration
  Vec *a, *d_v, *d_initial, *d_weights;
};

}  // namespace capsroute::CAPSROUTE_ISA::agreement
