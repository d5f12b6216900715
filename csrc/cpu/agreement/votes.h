// Routing by agreement from given votes, forward and backward. One sample goes through all
// iterations, so its votes come from memory once. Where samples are few, threads share its inputs.
#pragma once

#include "narrow_votes.h"

namespace capsroute::CAPSROUTE_ISA::agreement::votes {

inline int splits_of(const Agreement& x) {
  constexpr Index kFloatsWorthAThread = 32 << 10;
  const Index floats = x.I * x.J * (are_narrow(x) ? x.features + 1 : x.D);
  return 2 * x.B > x.threads ? 1 : int(max<Index>(1, min<Index>(x.threads, floats / kFloatsWorthAThread)));
}

class Sample : Couplings {
 public:
  Sample(const Agreement& x, Arena& arena)
      : Couplings(x, arena, x.J, splits_of(x), !are_narrow(x)), J(x.J), D(x.D), terms(x), narrow(*this, arena) {
    const Index padded = round_up(x.I, kPadding), count = x.d_out ? terms.count() : 1;
    weights = arena.rows(count * J, padded);
    vectors = arena.rows(count * J, D);
    d_c = arena.rows(x.d_out ? 2 * J : 0, padded);
    a = arena.rows(x.iterations * J, D);
    d_v = arena.rows(J, D);
    sums = arena.take<float>(x.sums ? 0 : x.iterations * J * D);
    partials = arena.rows(splits * J, D);
    inverse_norms = arena.rows(x.cosine ? J : 0, padded);
    along = arena.rows(x.cosine && x.d_out ? 2 * J : 0, padded);
  }

  void expect(Index next) {
    if (next >= x.B || splits > 1 || !are_usable(x) || x.mask || x.output_stride != D || x.input_stride != J * D)
      return;
    upcoming = x.inputs + next * x.sample_stride;
    to_fetch = x.I * J * D;
  }

  void forward(Index sample) {
    start(sample);
    for (Index r = 0; r < x.iterations; r++) {
      sum_earlier_outputs(r);
      if (r > 0) agree(r, weights);
      couple(r, weights);
      weigh(weights);
      fill(s(r)(0), J * D, 0);
      add_weighted_votes(weights, s(r));
      add_bias(s(r));
    }
    write_output(x, b, s(terms.last));
  }

  void backward(Index sample) {
    start(sample);
    for (Index r = 0; r < x.iterations; r++) sum_earlier_outputs(r);
    if (x.cosine) fill(along.first, J * along.stride, 0);
    fill(d_v.first, J * d_v.stride, 0);  // Every later a holds an iteration's v, so d_v = sum of d_a.
    for (Index r = terms.last; r >= terms.first; r--) {
      const Rows c = weights.every(terms.of_coupling(r) * J), d_s = vectors.every(terms.of_coupling(r) * J);
      for (Index j = 0; j < J; j++) {
        if (r == terms.last) output_backward(x, b * J + j, s(r)(j), d_s(j));
        else squash_backward(d_s(j), s(r)(j), d_v(j), D, agreeing_constant(x));
      }
      bias_backward(d_s);
      if (r > 0) agree(r, c);
      for (Index j = 0; j < J && x.cosine && terms.has_logit(r); j++) copy(along(J + j), c(j), padded_n);
      couple(r, c);
      const Rows d_b = terms.has_logit(r) ? weights.every(terms.of_logit(r) * J) : d_c.every(J);
      if (terms.has_logit(r) || wants_gradients()) {
        score(d_s, d_c);
        couple_backward(r, c, d_c, d_b);
      }
      if (terms.has_logit(r)) {
        if (x.cosine) cosine_backward(d_b);
        if (!x.accumulate) fill(d_v.first, J * d_v.stride, 0);
        add_weighted_votes(d_b, d_v);
        for (Index j = 0; j < J; j++) copy(vectors(terms.of_logit(r) * J + j), a(r * J + j), D);
      }
      weigh(c);
    }
    write_vote_gradient();
    if (x.cosine) subtract_along_votes();
    write_input_gradients();
    write_other_gradients();
  }

 private:
  static constexpr Index kAhead = 8;  // inputs whose votes are being fetched

  Rows s(Index r) const { return {(x.sums ? x.sums + b * x.iterations * J * D : sums) + r * J * D, D}; }

  const float* vote(Index i, Index j) const { return input(i) + j * output_stride; }

  void start(Index sample) {
    read(sample);
    if (are_narrow(x) && reads_inputs()) for_splits([&](Index begin, Index end, Index) { narrow.read(begin, end); });
    for (Index i = 0; i < padded_n && x.cosine; i++)
      for (Index j = 0; j < J; j++) inverse_norms(j)[i] = squash_factor(dot(vote(i, j), vote(i, j), D), 0);
  }

  void agree(Index r, Rows agreements) const {
    score(a.every(r * J), agreements);
    if (x.cosine) divide_by_norms(agreements);
  }

  void divide_by_norms(Rows y) const {
    for (Index j = 0; j < J; j++)
      for (Index i = 0; i < padded_n; i += kLanes) store(y(j) + i, load(y(j) + i) * load(inverse_norms(j) + i));
  }

  // Leaves d_b / |vote|, and sums that times the agreement.
  void cosine_backward(Rows d_b) const {
    divide_by_norms(d_b);
    for (Index j = 0; j < J; j++)
      for (Index i = 0; i < padded_n; i += kLanes)
        store(along(j) + i, load(along(j) + i) + load(d_b(j) + i) * load(along(J + j) + i));
  }

  // A cosine does not change along the vote.
  void subtract_along_votes() const {
    for (Index i = 0; i < n; i++) {
      for (Index j = 0; j < J; j++) {
        float* d_vote = d_inputs + (present[i] * J + j) * D;
        if (!has_output(j)) fill(d_vote, D, 0);
        for (Index d = 0; d < D && has_output(j); d += kLanes)
          store(d_vote + d, load(d_vote + d) - along(j)[i] * (inverse_norms(j)[i] * load(vote(i, j) + d)));
      }
    }
  }

  void sum_earlier_outputs(Index r) const {
    for (Index j = 0; j < J; j++) {
      float* sum = a(r * J + j);
      if (r == 0) {
        fill(sum, D, 0);
      } else {
        copy(sum, a((r - 1) * J + j), D);
        advance(x, sum, s(r - 1)(j));
      }
    }
  }

  // Calls body(i, the votes of inputs i to i + 3, D, split). Common widths are constants, so loops unroll.
  // Meanwhile it fetches a quarter of an upcoming sample, so that memory works while the core does.
  template <class Body> void for_fours(Body body) const {
    for_splits([&](Index begin, Index end, Index split) {
      const auto run = [&](auto width) {
        for (Index i = begin; i < min(end, n); i += 4) {
          const float* const four[4] = {input(i), input(i + 1), input(i + 2), input(i + 3)};
          body(i, four, width, split);
          for (const Index last = min(fetched + J * width, to_fetch); fetched < last; fetched += kPadding)
            __builtin_prefetch(upcoming + fetched, 0, 2);
        }
      };
      if (D == 16) run(Width<16>{});
      else if (D == 32) run(Width<32>{});
      else run(D);
    });
  }

  // scores(j)[i] = vote_ij . probes(j)
  void score(const Rows probes, const Rows scores) const {
    if (are_narrow(x))
      return for_splits([&](Index begin, Index end, Index) { narrow.score(begin, end, probes, scores); });
    for (Index j = 0; j < J && n < padded_n; j++) store(scores(j) + padded_n - kLanes, Vec{});
    const Index stride = output_stride, ahead = kAhead * input_stride;
    for_fours([=, J = J](Index i, auto& four, auto width, Index) {
      for (Index j = 0; j < J; j++) {
        Vec sums[4] = {};
        for (Index d = 0; d < width; d += kLanes) {
          const Vec probe = load_once(probes(j) + d);
          CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) {
            if (d % kPadding == 0) __builtin_prefetch(four[k] + j * stride + d + ahead);
            sums[k] += probe * load(four[k] + j * stride + d);
          }
        }
        *reinterpret_cast<Quad*>(scores(j) + i) = sum_lanes(sums);
      }
    });
  }

  // sums(j) += sum over i of factors(j)[i] vote_ij
  void add_weighted_votes(const Rows factors, const Rows sums) const {
    fill(partials.first, splits * J * partials.stride, 0);
    if (!are_narrow(x)) sum_wide_votes(factors);
    else
      for_splits([&](Index begin, Index end, Index split) {
        narrow.weighted_sums(begin, end, factors, partials.every(split * J));
      });
    for (Index row = 0; row < splits * J; row++)
      if (has_output(row % J)) add(sums(row % J), partials(row), D);
  }

  void sum_wide_votes(const Rows factors) const {
    const Index stride = output_stride, ahead = kAhead * input_stride;
    for_fours([=, J = J, partials = partials](Index i, auto& four, auto width, Index split) {
      for (Index j = 0; j < J; j++) {
        float* partial = partials(split * J + j);
        Vec w[4];
        CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) w[k] = splat(factors(j)[i + k]);
        for (Index d = 0; d < width; d += kLanes) {
          Vec sum{};
          CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) {
            if (d % kPadding == 0) __builtin_prefetch(four[k] + j * stride + d + ahead);
            sum += w[k] * load(four[k] + j * stride + d);
          }
          store(partial + d, load(partial + d) + sum);
        }
      }
    });
  }

  // d_vote_ij = sum over iterations of c_ij d_s_j + d_b_ij a_j
  void write_vote_gradient() const {
    if (are_narrow(x))
      return for_splits(
          [&](Index begin, Index end, Index) { narrow.write_gradient(begin, end, terms.count(), weights, vectors); });
    constexpr int kVectors = kPadding / kLanes;
    for_fours([J = J, n = n, count = terms.count(), weights = weights, vectors = vectors, present = present,
               partials = partials, d_votes = d_inputs](Index i, auto&, auto width, Index split) {
      float* rows[4];  // Past the last input, they lead to scratch memory.
      for (int k = 0; k < 4; k++) rows[k] = i + k < n ? d_votes + present[i + k] * J * width : partials(split * J);
      for (Index j = 0; j < J; j++) {
        for (Index d = 0; d < width; d += kPadding) {
          Vec sums[4][kVectors] = {};
          for (Index row = j; row < count * J; row += J) {
            const float *w = weights(row) + i, *vector = vectors(row) + d;
            CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) {
              CAPSROUTE_UNROLL for (int v = 0; v < kVectors; v++) sums[k][v] += w[k] * load(vector + v * kLanes);
            }
          }
          CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) {
            CAPSROUTE_UNROLL for (int v = 0; v < kVectors; v++) {
              store(rows[k] + j * width + d + v * kLanes, sums[k][v]);
            }
          }
        }
      }
    });
  }

  const Index J, D;
  const Terms terms;
  const NarrowVotes narrow;
  const float* upcoming = nullptr;
  Index to_fetch = 0;
  mutable Index fetched = 0;
  Rows weights, vectors;  // J rows for each term
  float* sums;            // without a tape
  Rows a, d_c, d_v, partials;
  Rows inverse_norms, along;  // for a cosine; `along` also has room for an iteration's agreements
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
  in_parallel(x.B, splits_of(x) > 1 ? 1 : x.threads, [&](Index b, int worker) {
    Arena arena(x.workspace + worker * bytes);
    Sample sample(x, arena);
    sample.expect(b + 1);
    x.d_out ? sample.backward(b) : sample.forward(b);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::votes
