// Routing by agreement, forward and backward: one sample goes through all iterations, so its votes
// come from memory once. The logits are never accumulated, since with a_j the sum of the earlier v_j,
//     b_ij = initial_ij + vote_ij . a_j
#pragma once

#include "softmax.h"
#include "tiling.h"

namespace capsroute::CAPSROUTE_ISA {

// v = s |s| / (1 + |s|^2), added to `to`.
inline void add_squashed(float* to, const float* s, Index D) {
  const float squares = dot(s, s, D), factor = __builtin_sqrtf(squares) / (1 + squares);
  for (Index d = 0; d < D; d += kLanes) store(to + d, load(to + d) + factor * load(s + d));
}

inline void undo_squash(float* d_s, const float* s, const float* d_v, Index D) {
  const float squares = dot(s, s, D), length = __builtin_sqrtf(squares), inverse = 1 / (1 + squares);
  const float along_s = length > 0 ? dot(s, d_v, D) / length * inverse * (1 - squares) * inverse : 0;
  for (Index d = 0; d < D; d += kLanes)
    store(d_s + d, length * inverse * load(d_v + d) + along_s * load(s + d));
}

class AgreementSample : Votes {
 public:
  AgreementSample(const Votes& votes, Arena& arena) : Votes(votes) {
    const Index padded = round_up(I, kPadding);
    present = arena.take<Index>(padded), terms = arena.take<Term>(2 * iterations);
    a = arena.rows(iterations * J, D), d_s = arena.rows(iterations * J, D), d_v = arena.rows(J, D);
    c = arena.rows(iterations * J, padded), d_b = arena.rows(iterations * J, padded);
    initial = arena.rows(J, padded), d_c = arena.rows(J, padded);
  }

  void expect(Index b) {
    if (b >= B || mask || output_stride != D || input_stride != J * D) return;
    upcoming = votes + b * sample_stride, to_fetch = I * J * D;
  }

  void forward(Index b, float* out) {
    read(b);
    for (Index r = 0; r < iterations; r++) {
      sum_earlier_outputs(r);
      couple(r, c);
      fill(s(r * J), J * D, 0);
      add_weighted_votes(c, s.every(r * J));
    }
    fill(out, J * D, 0);
    for (Index j = 0; j < J; j++) (squash_output ? add_squashed : copy)(out + j * D, s(last() * J + j), D);
  }

  void backward(Index b, const float* d_out, float* d_votes, float* d_logits) {
    read(b);
    for (Index r = 0; r < iterations; r++) sum_earlier_outputs(r);
    fill(d_v.first, J * d_v.stride, 0);  // Every later a holds an iteration's v, so d_v = sum of d_a.
    for (Index r = last(); r >= first_with_gradient(); r--) {
      const Index row = r * J;
      for (Index j = 0; j < J; j++) {
        if (r == last() && !squash_output) copy(d_s(row + j), d_out + j * D, D);
        else undo_squash(d_s(row + j), s(row + j), r == last() ? d_out + j * D : d_v(j), D);
      }
      couple(r, c.every(row));
      if (!passes_to_votes(r) && !d_logits) continue;
      score(d_s.every(row), d_c);
      fill(d_b(row), J * d_b.stride, 0);
      undo_softmax(J, padded_n, softmax_over_outputs, c.every(row), 1, d_c, d_b.every(row));
      if (passes_to_votes(r)) add_weighted_votes(d_b.every(row), d_v);
    }
    write_vote_gradient(b, d_votes);
    if (!d_logits) return;
    fill(d_logits, I * J, 0);
    for (Index r = first_with_gradient(); r < iterations; r++)
      for (Index j = 0; j < J; j++)
        for (Index i = 0; i < n; i++) d_logits[present[i] * J + j] += d_b(r * J + j)[i];
  }

 private:
  static constexpr Index kAhead = 8;  // inputs whose votes are being fetched
  template <Index value> struct Width { constexpr operator Index() const { return value; } };

  Index last() const { return iterations - 1; }
  Index first_with_gradient() const { return detach ? last() : 0; }
  bool passes_to_votes(Index r) const { return r > 0 && !detach; }  // whether its b does
  const float* votes_of(Index i) const { return sample + present[i] * input_stride; }

  // Lists the inputs that are present. Masked ones are never read.
  void read(Index b) {
    sample = votes + b * sample_stride, s = {pooled + b * iterations * J * D, D}, n = 0;
    for (Index i = 0; i < I; i++)
      if (!mask || mask[b * I + i]) present[n++] = i;
    padded_n = round_up(n, kLanes);
    for (Index i = n; i < padded_n; i++) present[i] = present[0];
    for (Index j = 0; j < J; j++) {
      for (Index i = 0; i < n; i++) initial(j)[i] = initial_logits[present[i] * J + j];
      fill(initial(j) + n, padded_n - n, softmax_over_outputs ? 0 : -kInfinity);
    }
  }

  void sum_earlier_outputs(Index r) const {
    for (Index row = r * J; row < (r + 1) * J; row++) {
      if (r == 0) fill(a(row), D, 0);
      else copy(a(row), a(row - J), D), add_squashed(a(row), s(row - J), D);
    }
  }

  void couple(Index r, Rows coupling) const {
    if (r > 0) score(a.every(r * J), coupling);
    for (Index j = 0; j < J && r > 0; j++) add(coupling(j), initial(j), padded_n);
    softmax(J, padded_n, softmax_over_outputs, r > 0 ? coupling : initial, coupling);
  }

  // Calls body(i, the votes of inputs i to i + 3, D). Common widths are constants, so loops unroll.
  // Meanwhile it fetches a quarter of an upcoming sample, so that memory works while the core does.
  template <class Body> void for_fours(Body body) const {
    const auto run = [&](auto width) {
      for (Index i = 0; i < padded_n; i += 4) {
        const float* const four[4] = {votes_of(i), votes_of(i + 1), votes_of(i + 2), votes_of(i + 3)};
        body(i, four, width);
        for (const Index end = min(fetched + J * width, to_fetch); fetched < end; fetched += kPadding)
          __builtin_prefetch(upcoming + fetched, 0, 2);
      }
    };
    if (D == 16) run(Width<16>{});
    else if (D == 32) run(Width<32>{});
    else run(D);
  }

  // scores(j)[i] = vote_ij . probes(j)
  void score(const Rows probes, const Rows scores) const {
    for_fours([=, J = J, stride = output_stride, ahead = kAhead * input_stride](Index i, auto& four, auto width) {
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

  // sums(j) += sum over i of weights(j)[i] vote_ij
  void add_weighted_votes(const Rows weights, const Rows sums) const {
    for (Index j = 0; j < J; j++) fill(weights(j) + n, padded_n - n, 0);
    for_fours([=, J = J, stride = output_stride, ahead = kAhead * input_stride](Index i, auto& four, auto width) {
      for (Index j = 0; j < J; j++) {
        Vec w[4];
        CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) w[k] = splat(weights(j)[i + k]);
        for (Index d = 0; d < width; d += kLanes) {
          Vec total{};
          CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) {
            if (d % kPadding == 0) __builtin_prefetch(four[k] + j * stride + d + ahead);
            total += w[k] * load(four[k] + j * stride + d);
          }
          store(sums(j) + d, load(sums(j) + d) + total);
        }
      }
    });
  }

  // d_vote_ij = sum over iterations of c_ij d_s_j + d_b_ij a_j
  void write_vote_gradient(Index b, float* d_votes) const {
    for (Index i = 0; i < I && mask; i++)
      if (!mask[b * I + i]) fill(d_votes + i * J * D, J * D, 0);
    Index count = 0;
    for (Index r = first_with_gradient(); r < iterations; r++) {
      terms[count++] = {c(r * J), d_s(r * J)};
      if (passes_to_votes(r)) terms[count++] = {d_b(r * J), a(r * J)};
    }
    constexpr int kVectors = kPadding / kLanes;
    for_fours([=, *this](Index i, auto&, auto width) {
      float* rows[4];  // Past the last input, they lead to scratch memory.
      for (int k = 0; k < 4; k++) rows[k] = i + k < n ? d_votes + present[i + k] * J * width : d_v.first;
      for (Index j = 0; j < J; j++) {
        for (Index d = 0; d < width; d += kPadding) {
          Vec sums[4][kVectors] = {};
          for (Index t = 0; t < count; t++) {
            const float *weights = terms[t].weights + j * c.stride + i, *x = terms[t].vectors + j * a.stride + d;
            CAPSROUTE_UNROLL for (int k = 0; k < 4; k++)
              CAPSROUTE_UNROLL for (int v = 0; v < kVectors; v++) sums[k][v] += weights[k] * load(x + v * kLanes);
          }
          CAPSROUTE_UNROLL for (int k = 0; k < 4; k++)
            CAPSROUTE_UNROLL for (int v = 0; v < kVectors; v++)
              store(rows[k] + j * width + d + v * kLanes, sums[k][v]);
        }
      }
    });
  }

  struct Term { const float *weights, *vectors; };
  Term* terms;
  const float *sample = nullptr, *upcoming = nullptr;
  Index to_fetch = 0;
  mutable Index fetched = 0;
  Index *present, n = 0, padded_n = 0;
  Rows s{}, a, d_s, c, d_b;  // J rows for each iteration
  Rows initial, d_c, d_v;    // J rows
};

inline Index sample_bytes(const Votes& votes) {
  Arena arena;
  AgreementSample(votes, arena);
  return arena.bytes;
}

inline Index agreement_workspace(const Votes& votes, int threads) {
  return min<Index>(threads, votes.B) * sample_bytes(votes);
}

inline void agree(const Votes& votes, int threads, float* out, char* workspace) {
  in_parallel(votes.B, threads, [&](Index b, int worker) {
    Arena arena(workspace + worker * sample_bytes(votes));
    AgreementSample sample(votes, arena);
    sample.expect(b + threads);
    sample.forward(b, out + b * votes.J * votes.D);
  });
}

inline void undo_agreement(const Votes& votes, int threads, const float* d_out, float* d_votes,
                           float* d_logits, char* workspace) {
  const Index pairs = votes.I * votes.J;
  in_parallel(votes.B, threads, [&](Index b, int worker) {
    Arena arena(workspace + worker * sample_bytes(votes));
    AgreementSample sample(votes, arena);
    sample.expect(b + threads);
    sample.backward(b, d_out + b * votes.J * votes.D, d_votes + b * pairs * votes.D,
                    d_logits ? d_logits + b * pairs : nullptr);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA
