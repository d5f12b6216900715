// Context-guided routing, forward: each tile of tokens goes through all iterations.
#pragma once

#include "routing.h"

namespace capsroute::CAPSROUTE_ISA::context {

inline bool converts_result(const Dimensions& sizes) {
  return sizes.has_bfloat16_context || sizes.context_features < sizes.Dm;
}

// A single iteration is done with each sample before it reads the next.
inline bool keeps_samples(const Dimensions& sizes, int splits) {
  return sizes.iterations > 1 || splits > 1 || sizes.has_few_capsules != sizes.has_projections;
}

struct ForwardScratch {
  Samples samples;
  Rows logits, weights;
  Rows m;         // where the result is not padded, or not float32
  Record record;  // serves every iteration in turn when no tape is kept

  ForwardScratch(const Dimensions& sizes, const Tiling& tiling, Arena& arena) {
    const Index rows = tiling.most_rows, N = round_up(sizes.N, kPadding);
    samples = Samples(sizes, tiling, arena, keeps_samples(sizes, tiling.splits));
    logits = arena.rows(rows, N);
    weights = arena.rows(rows, N);
    m = arena.rows(converts_result(sizes) ? rows : 0, sizes.Dm);
    record.query = arena.rows(rows, sizes.Du);
    record.z = arena.rows(rows, sizes.Du);
    record.pearson = arena.rows(rows, N);
    record.agreement = arena.rows(rows, N);
    record.pooled = arena.rows(rows, sizes.Du);
    record.vote = arena.rows(sizes.is_folded() ? 0 : rows, sizes.Dv);
    record.gate = arena.rows(rows, sizes.Dm);
    record.query_norm = arena.rows(rows, 1);
  }
};

class ForwardTile : TileOfRows {
 public:
  ForwardTile(const Problem& problem, const Weights& weights, const Tile& tile, const ForwardScratch& scratch,
              float* out)
      : TileOfRows(problem, weights, tile, scratch.samples), scratch(scratch), out(out),
        m(converts_result(*this) ? scratch.m : Rows{out + first_row * Dm, Dm}) {}

  void run() const {
    read_context(m);
    const bool projects = has_few_capsules && !has_projections;
    if (projects) project_capsules();
    for (Index r = 0; r < iterations; r++) {
      const Record now = record_of(r);
      const Rows z = r + 1 < iterations ? record_of(r + 1).z : Rows{};
      make_queries(now, r ? 1 : J);
      for_samples([&](Index p, int splits) {
        const Sample& sample = r == 0 && !projects ? read(p, splits, keeps_samples(*this, tile.splits)) : samples[p];
        const Index row = p * sample_rows;
        correlate(sample, r, now.from(row), splits);
        weigh(sample, r, now.from(row), scratch.logits.every(row), scratch.weights.every(row));
        aggregate(p, r ? 1 : J, scratch.weights.every(row), now.from(row), z.first ? z.every(row) : z, splits);
      });
      if (!has_few_capsules) project(tokens, [&](Index j) { return now.pooled.every(j, J); }, now.vote, now.gate, z);
      update(r, now);
    }
    if (converts_result(*this)) write_rows(out, first_row, rows, m);
  }

 private:
  Record record_of(Index r) const { return problem.tape.probes ? kept(r) : scratch.record; }

  // q = W_m m + query_bias, centred and of unit length. At first, `alike` neighbouring rows have the same m.
  void make_queries(const Record& now, Index alike) const {
    weights.query.multiply_rows(rows / alike, m.every(0, alike), 0, now.query.every(0, alike));
    for (Index row = 0; row < rows; row += 4 * alike)
      standardize(now.from(row), min<Index>((rows - row) / alike, 4), alike);
    for (Index row = 0; row < rows && alike > 1; row++) {
      if (row % alike == 0) continue;
      copy(now.query(row), now.query(row - 1), Du);
      *now.query_norm(row) = *now.query_norm(row - 1);
    }
  }

  // For up to four rows that are `step` apart.
  void standardize(const Record& now, Index count, Index step) const {
    const Rows q = now.query.every(0, step);
    for (Index k = 0; k < count; k++) add(q(k), weights.query_bias, Du);
    const Moments of_q = moments(q, count, features, problem.options.eps);
    IntVec lanes;
    for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
    for (Index k = 0, width = Du, own = features; k < count; k++) {
      const float origin = of_q.origin[k], offset = of_q.offset[k];
      const float inverse_norm = *now.query_norm(k * step) = of_q.inverse_norm[k];
      for (Index d = 0; d < width; d += kLanes) {
        const Vec unit = (load(q(k) + d) - origin - offset) * inverse_norm;
        store(q(k) + d, as_multiplied(lanes < int(own - d) ? unit : Vec{}));
      }
    }
  }

  // pearson_i = (u_i - mean_i) . q / |u_i - mean_i|, and agreement_i = u_i . z.
  void correlate(const Sample& sample, Index r, const Record& now, int splits) const {
    const Index alike = r ? 1 : J, count = sample_rows / alike;
    const Interleaved probes{now.query.every(0, alike), now.z, r > 0};
    const Interleaved scores{now.pearson.every(0, alike), now.agreement, r > 0};
    sample.score(probes.count(count), Du, probes, scores, splits);
    for (Index i = 0; i < scores.count(count); i++) fill(scores(i) + sample.n, round_up(N, kPadding) - sample.n, 0);
    for (Index row = 0; row < sample_rows; row += alike) {
      const float query_sum = sum(now.query(row), Du);  // 0 but for rounding, which a large mean magnifies
      float* pearson = now.pearson(row);
      for (Index i = 0; i < sample.padded_n; i += kLanes) {
        const Vec centred = load(pearson + i) - load(sample.means + i) * query_sum;
        store(pearson + i, centred * load(sample.inverse_norms + i));
      }
      for (Index j = 1; j < alike; j++) copy(now.pearson(row + j), pearson, round_up(N, kPadding));
    }
  }

  // w = alpha c + beta rho
  void weigh(const Sample& sample, Index r, const Record& now, Rows logits, Rows w) const {
    for (Index row = 0; row < sample_rows; row += J)
      couple(problem, sample, r, now.from(row), logits.every(row), w.every(row));
    for (Index row = 0; row < sample_rows; row += r || has_few_capsules ? 1 : J) {
      for (Index i = 0; i < sample.padded_n; i += kLanes) {
        const Vec rho = tanh_of_correlation(load(now.pearson(row) + i));
        store(w(row) + i, sample.alpha * load(w(row) + i) + sample.beta * rho);
      }
    }
  }

  // s = w U. Over few capsules, the gate and z come straight from those of the capsules.
  void aggregate(Index p, Index alike, Rows w, const Record& now, Rows z, int splits) const {
    const Sample& sample = samples[p];
    if (!has_few_capsules) {
      sample.weighted_sums(sample_rows / alike, features, w.every(0, alike), now.pooled.every(0, alike), splits);
      for (Index row = 0; row < sample_rows && alike > 1; row++)
        if (row % alike) copy(now.pooled(row), now.pooled(row - 1), Du);
      return;
    }
    for (Index j = 0; j < J; j++) {
      const auto projected = [&](Index i) -> const float* {
        if (!has_projections) return samples.projected((sample.first + i) * J + j);
        const Index capsule = (tile.first_sample + p) * N + samples.place(sample, i);
        return in.statistics + capsule * in.statistics_stride + kPadding + j * projected_width();
      };
      const Index count = tile.tokens_per_sample;
      multiply(count, sample.n, Dm, w.every(j, J), projected, now.gate.every(j, J), Write::kReplace);
      if (z.first)
        multiply(count, sample.n, Du, w.every(j, J), part_of(projected, 0, Dm), z.every(j, J), Write::kReplace);
    }
  }

  // gate = W_v W_j s, and z = gamma W_j^T W_j s if it is wanted, for `count` rows s_of(j) of each output.
  template <class S> void project(Index count, S s_of, Rows votes, Rows gates, Rows z) const {
    for (Index j = 0; j < J; j++) {
      const auto from = [&](auto x, Index matrix) {
        weights.gate.multiply_rows(count, x, matrix, gates.every(j, J));
        if (z.first) weights.gram.multiply_rows(count, x, j, z.every(j, J));
      };
      if (is_folded()) {
        from(s_of(j), j);
      } else {
        weights.vote.multiply_rows(count, s_of(j), j, votes.every(j, J));
        from(votes.every(j, J), 0);
      }
    }
    for (Index row = 0; row < count * J && z.first && !is_folded(); row++) scale(z(row), in.gamma, Du);
  }

  void project_capsules() const {
    const Index count = read_all();
    const Rows projected = samples.projected;
    project(
        count, [&](Index) { return samples.all(); }, samples.votes, projected,
        iterations > 1 ? projected.from_column(Dm) : Rows{});
    if (!problem.tape.probes || tile.first_token % T) return;
    for_kept_projections([](float* tape, Index room, Rows from, Index count, Index width) {
      for (Index i = 0; i < count; i++) copy(tape + i * width, from(i), width);
      fill(tape + count * width, room - count * width, 0);
    });
  }

  // m = dropout(m * (gate + gate_bias))
  void update(Index r, const Record& now) const {
    for (Index row = 0; row < rows; row++) {
      float *gate = now.gate(row), *x = m(row);
      for (Index d = 0; d < Dm; d += kLanes) {
        const Vec whole = load(gate + d) + load(weights.gate_bias + d);
        store(gate + d, whole);
        store(x + d, load(x + d) * whole);
      }
      drop_out(problem, r, first_row + row, x);
    }
  }

  const ForwardScratch& scratch;
  float* const out;
  const Rows m;
};

inline Index forward_workspace(const Dimensions& sizes, int threads) {
  const Tiling tiling(sizes, threads);
  Arena arena;
  Weights(sizes, Inputs{}, true, tiling, arena);
  return arena.bytes + tiling.workers * scratch_bytes<ForwardScratch>(sizes, tiling);
}

inline void forward(const Problem& problem, float* out, char* workspace) {
  const Tiling tiling(problem.sizes, problem.threads);
  Arena arena(workspace);
  const Weights weights(problem.sizes, problem.in, true, tiling, arena);
  weights.pack(problem.threads);
  in_parallel(tiling.tiles, problem.threads, [&](Index tile, int worker) {
    const auto scratch = scratch_of<ForwardScratch>(worker, problem.sizes, tiling, workspace + arena.bytes);
    ForwardTile(problem, weights, tiling.tile(tile), scratch, out).run();
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::context
