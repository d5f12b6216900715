// The steps of routing that forward and backward share.
#pragma once

#include "../simd/softmax.h"
#include "samples.h"
#include "weights.h"

namespace capsroute::CAPSROUTE_ISA::context {

// Iteration r's part of the tape, from some row on.
struct Record {
  Rows query, z;            // the probes; the first iteration has no z
  Rows pearson, agreement;  // their scores against the capsules
  Rows pooled, vote, gate, query_norm;

  Record from(Index row) const {
    return {query.every(row),  z.every(row),    pearson.every(row), agreement.every(row),
            pooled.every(row), vote.every(row), gate.every(row),    query_norm.every(row)};
  }
};

// What a tile knows in either direction. Its rows are (token, j) pairs.
class TileOfRows : protected Dimensions {
 protected:
  TileOfRows(const Problem& problem, const Weights& weights, const Tile& tile, const Samples& samples)
      : Dimensions(problem.sizes), problem(problem), in(problem.in), weights(weights), tile(tile), samples(samples),
        tokens(tile.tokens()), rows(tokens * J), first_row(tile.first_token * J),
        sample_rows(tile.tokens_per_sample * J) {}

  Record kept(Index r) const {
    const Tape& tape = problem.tape;
    const Index R = iterations, probes = 2 * R - 1, query = 2 * r, z = max<Index>(query - 1, 0);
    const Rows probe{tape.probes, Du}, score{tape.scores, round_up(N, kPadding)};
    const auto each = [&](float* part, Index width) { return Rows{part, width}.every(r, R); };
    return Record{probe.every(query, probes), probe.every(z, probes),   score.every(query, probes),
                  score.every(z, probes),     each(tape.pooled, Du),    each(tape.votes, Dv),
                  each(tape.gates, Dm),       each(tape.query_norms, 1)}
        .from(first_row);
  }

  // Calls body(p, splits) for each sample p of the tile. Its threads take a sample each, or else share every sample.
  template <class Body> void for_samples(Body body) const {
    if (tile.splits > 1 && tile.samples >= tile.splits)
      return in_parallel(tile.samples, tile.splits, [&](Index p, int) { body(p, 1); });
    for (Index p = 0; p < tile.samples; p++) body(p, tile.splits);
  }

  const Sample& read(Index p, int splits, bool keeps_all = true) const {
    return samples.read(p, keeps_all ? p * N : 0, problem, tile.first_sample + p, splits);
  }

  void read_context(Rows m) const {
    with_numbers(in.context, has_bfloat16_context, [&](const auto* numbers) {
      for (Index row = 0; row < rows; row++)
        widen(m(row), numbers + (tile.first_token + row / J) * context_features, context_features);
    });
  }

  // To a tensor whose rows are like the context's.
  void write_rows(float* tensor, Index first, Index count, Rows from) const {
    with_numbers(tensor, has_bfloat16_context, [&](auto* numbers) {
      for (Index row = 0; row < count; row++)
        convert(numbers + (first + row) * context_features, from(row), context_features);
    });
  }

  // Lists the capsules of all samples without gaps, and counts them.
  Index read_all() const {
    Index count = 0;
    for (Index p = 0; p < tile.samples; p++) count += samples.read(p, count, problem, tile.first_sample + p, 1).n;
    return count;
  }
  Index capsule_count() const { return samples[tile.samples - 1].first + samples[tile.samples - 1].n; }

  // Over few capsules there is no s, and the tape has the capsules' projections in the place of the rows'.
  // Calls visit(a sample's part of the tape, its size, the tile's rows for it, their number, their width).
  template <class Visit> void for_kept_projections(Visit visit) const {
    for (Index p = 0; p < tile.samples; p++) {
      const Index slots = T * J * iterations, start = (tile.first_sample + p) * slots;
      const Index first = samples[p].first * J, count = samples[p].n * J;
      visit(problem.tape.pooled + start * Du, slots * Du, samples.projected.every(first), count, projected_width());
      if (!is_folded()) visit(problem.tape.votes + start * Dv, slots * Dv, samples.votes.every(first), count, Dv);
    }
  }

  const Problem& problem;
  const Inputs& in;
  const Weights& weights;
  const Tile tile;
  const Samples& samples;
  const Index tokens, rows, first_row, sample_rows;
};

// The rows of two matrices in turn, or of the first alone, so that one pass over U serves both.
struct Interleaved {
  Rows first, second;
  bool both;
  Index count(Index rows) const { return rows << both; }
  float* operator()(Index i) const { return (both && i % 2 ? second : first)(i >> both); }
};

// Brings the logits b of one token's J rows up to iteration r, and takes c = softmax(b).
inline void couple(const Problem& problem, const Sample& sample, Index r, const Record& token, Rows logits,
                   Rows coupling) {
  const Index J = problem.sizes.J, n = sample.n, padded_n = sample.padded_n;
  const bool over_outputs = problem.options.softmax_over_outputs;
  for (Index j = 0; j < J; j++) {
    float* b = logits(j);
    if (r == 0) {
      // The first iteration's outputs are alike, but over few capsules each takes its own sum.
      if (j == 0 || problem.sizes.has_few_capsules) even_softmax(J, n, padded_n, over_outputs, coupling(j));
      if (problem.sizes.iterations == 1) continue;
      fill(b, padded_n, 0);
      if (!over_outputs) fill(b + n, padded_n - n, -kInfinity);
      continue;
    }
    for (Index i = 0; i < padded_n; i += kLanes) {
      const Vec rho = tanh_of_correlation(load(token.pearson(j) + i));
      store(b + i, load(b + i) + rho * load(token.agreement(j) + i));
    }
  }
  if (r > 0) softmax(J, padded_n, over_outputs, logits, coupling);
}

// Applies iteration r's dropout to x, which is a row of m or of its gradient.
inline void drop_out(const Problem& problem, Index r, Index row, float* __restrict x) {
  if (!problem.in.keep) return;
  const Dimensions& sizes = problem.sizes;
  const std::uint8_t* keep = problem.in.keep + (r * sizes.B * sizes.T * sizes.J + row) * sizes.context_features;
  const float scale = problem.options.keep_scale;
  for (Index d = 0; d < sizes.context_features; d++) x[d] *= keep[d] * scale;
}

}  // namespace capsroute::CAPSROUTE_ISA::context
