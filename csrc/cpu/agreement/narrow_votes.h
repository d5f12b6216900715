// One sample's narrow votes, with a lane for each input, since their features would leave most lanes idle.
// Row (j, d) holds that feature of the inputs that are present, and then zeros.
#pragma once

#include "couplings.h"

namespace capsroute::CAPSROUTE_ISA::agreement::votes {

inline bool are_narrow(const Agreement& x) { return x.features <= kNarrow && x.I >= kNarrow && !x.cosine; }

// Each method takes the inputs from `begin` to `end`, which are whole vectors.
class NarrowVotes {
 public:
  NarrowVotes(const Couplings& sample, Arena& arena)
      : sample(sample), x(sample.x), J(x.J), D(x.features),
        rows(arena.rows(are_narrow(x) ? J * D : 0, round_up(x.I, kPadding))) {}

  void read(Index begin, Index end) const {
    const Index joined = x.output_stride == D ? J : 1;
    for (Index j = 0; j < J; j += joined)
      sample.read_columns(rows.every(j * D), x.inputs, x.has_bfloat16_inputs,
                          sample.b * x.sample_stride + j * x.output_stride, x.input_stride, joined * D, begin, end);
  }

  // scores(j)[i] = vote_ij . probes(j)
  void score(Index begin, Index end, Rows probes, Rows scores) const {
    for (Index j = 0; j < J; j++) combine(begin, end, D, {probes(j), 1}, rows.every(j * D), scores(j));
  }

  // sums(j) = sum over i of factors(j)[i] vote_ij
  void weighted_sums(Index begin, Index end, Rows factors, Rows sums) const {
    for (Index j = 0; j < J; j++) {
      for (Index d = 0; d < D; d += 4) {
        const float* four[4];
        for (int k = 0; k < 4; k++) four[k] = rows(j * D + min(d + k, D - 1));
        Vec products[4] = {};
        for (Index i = begin; i < end; i += kLanes) {
          CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) products[k] += load(factors(j) + i) * load(four[k] + i);
        }
        const Quad totals = sum_lanes(products);
        for (Index k = 0; k < min<Index>(4, D - d); k++) sums(j)[d + k] = totals[k];
      }
    }
  }

  // d_vote_ij = the sum over terms of their weights times their vectors. It takes the votes' place.
  void write_gradient(Index begin, Index end, Index terms, Rows weights, Rows vectors) const {
    for (Index j = 0; j < J; j++)
      for (Index d = 0; d < D; d++)
        combine(begin, end, terms, vectors.every(j, J).from_column(d), weights.every(j, J), rows(j * D + d));
    sample.write_columns(x.d_inputs, x.has_bfloat16_inputs, rows, J * D, begin, end);
  }

 private:
  // to[i] = sum over k of *factors(k) from(k)[i]
  static void combine(Index begin, Index end, Index count, Rows factors, Rows from, float* to) {
    for_row_blocks<4>((end - begin) / kLanes, [=](Index first, auto some) {
      const Index i = begin + first * kLanes;
      Vec sums[some.kValue] = {};
      for (Index k = 0; k < count; k++) {
        CAPSROUTE_UNROLL for (int v = 0; v < some.kValue; v++) sums[v] += *factors(k) * load(from(k) + i + v * kLanes);
      }
      CAPSROUTE_UNROLL for (int v = 0; v < some.kValue; v++) store(to + i + v * kLanes, sums[v]);
    });
  }

  const Couplings& sample;
  const Agreement& x;
  const Index J, D;
  const Rows rows;
};

}  // namespace capsroute::CAPSROUTE_ISA::agreement::votes
