// Context-guided routing, forward: each tile of tokens goes through all iterations.
#pragma once

#include "routing.h"

namespace capsroute::CAPSROUTE_ISA {

struct ForwardScratch {
  Pictures pictures;
  Rows logits, weights;
  Record record;  // serves every iteration in turn when no tape is kept

  ForwardScratch(const Sizes& sizes, const Tiling& tiling, Arena& arena) {
    const Index rows = tiling.most_rows, N = round_up(sizes.N, kPadding);
    pictures = Pictures(tiling.most_pictures, sizes.N, arena);
    logits = arena.rows(rows, N);
    weights = arena.rows(rows, N);
    record.query = arena.rows(rows, sizes.Du);
    record.z = arena.rows(rows, sizes.Du);
    record.pearson = arena.rows(rows, N);
    record.agreement = arena.rows(rows, N);
    record.pooled = arena.rows(rows, sizes.Du);
    record.gate = arena.rows(rows, sizes.Dm);
    record.query_norm = arena.rows(rows, 1);
  }
};

class ForwardTile : Sizes {
 public:
  ForwardTile(const Problem& problem, const Tile& tile, const ForwardScratch& scratch, float* out)
      : Sizes(problem.sizes), problem(problem), in(problem.in), tile(tile), scratch(scratch),
        tokens(tile.tokens()), rows(tokens * J), first_row(tile.first_token * J),
        m{out + first_row * Dm, Dm} {}

  void run() const {
    for (Index row = 0; row < rows; row++)
      copy(m(row), in.context + (tile.first_token + row / J) * Dm, Dm);
    for (Index r = 0; r < iterations; r++) {
      const Record now = record_of(r);
      make_queries(now);
      for (Index p = 0; p < tile.pictures; p++) {
        const Picture& picture =
            r == 0 ? scratch.pictures.read(p, problem, tile.first_picture + p) : scratch.pictures[p];
        const Index row = p * tile.tokens_per_picture * J;
        correlate(picture, r, now.from(row));
        aggregate(picture, r, now.from(row), scratch.logits.every(row));
      }
      update(r, now);
    }
  }

 private:
  Record record_of(Index r) const {
    return problem.tape.probes ? record(problem.tape, *this, r).from(first_row) : scratch.record;
  }

  // q = W_m m + query_bias, centred and of unit length.
  void make_queries(const Record& now) const {
    dot_products(rows, Du, Dm, m, matrix(in.query_weight, 0, Du, Dm), now.query);
    for (Index row = 0; row < rows; row++) {
      float* q = now.query(row);
      add(q, in.query_bias, Du);
      const Moments of_q = moments(q, features, problem.options.eps);
      for (Index d = 0; d < Du; d += kLanes) store(q + d, (load(q + d) - of_q.mean) * of_q.inverse_norm);
      fill(q + features, Du - features, 0);
      *now.query_norm(row) = of_q.inverse_norm;
    }
  }

  // pearson_i = (u_i - mean_i) . q / |u_i - mean_i|, and agreement_i = u_i . z.
  void correlate(const Picture& picture, Index r, const Record& now) const {
    const Index count = tile.tokens_per_picture * J, n = picture.n;
    const Interleaved probes{now.query, now.z, r > 0}, scores{now.pearson, now.agreement, r > 0};
    dot_products(probes.count(count), n, Du, probes, picture.U(), scores);
    for (Index i = 0; i < scores.count(count); i++) fill(scores(i) + n, round_up(N, kPadding) - n, 0);
    for (Index row = 0; row < count; row++) {
      Vec sums{};
      for (Index d = 0; d < Du; d += kLanes) sums += load(now.query(row) + d);
      const float query_sum = sum_lanes(sums);  // 0 but for rounding, which a large mean magnifies
      float* pearson = now.pearson(row);
      for (Index i = 0; i < picture.padded_n; i += kLanes) {
        const Vec centred = load(pearson + i) - load(picture.means + i) * query_sum;
        store(pearson + i, centred * load(picture.inverse_norms + i));
      }
    }
  }

  // s = sum_i (alpha c_i + beta rho_i) u_i
  void aggregate(const Picture& picture, Index r, const Record& now, Rows logits) const {
    const Index count = tile.tokens_per_picture * J;
    const Rows w = scratch.weights;
    for (Index row = 0; row < count; row += J)
      couple(problem, picture, r, now.from(row), logits.every(row), w.every(row));
    for (Index row = 0; row < count; row++) {
      for (Index i = 0; i < picture.padded_n; i += kLanes) {
        const Vec rho = tanh_of_correlation(load(now.pearson(row) + i));
        store(w(row) + i, picture.alpha * load(w(row) + i) + picture.beta * rho);
      }
    }
    multiply(count, picture.n, Du, w, picture.U(), now.pooled, Write::kReplace);
  }

  // m = dropout(m * (W_v W_j s + gate_bias)), and the next iteration's z = gamma W_j^T W_j s.
  void update(Index r, const Record& now) const {
    for (Index j = 0; j < J; j++) {
      const Rows s = now.pooled.every(j, J);
      dot_products(tokens, Dm, Du, s, matrix(in.gate_weight, j, Dm, Du), now.gate.every(j, J));
      if (r + 1 < iterations)
        dot_products(tokens, Du, Du, s, matrix(in.gram_weight, j, Du, Du), record_of(r + 1).z.every(j, J));
    }
    for (Index row = 0; row < rows; row++) {
      float* gate = now.gate(row);
      add(gate, in.gate_bias, Dm);
      for (Index d = 0; d < Dm; d += kLanes) store(m(row) + d, load(m(row) + d) * load(gate + d));
      drop_out(problem, r, first_row + row, m(row));
    }
  }

  const Problem& problem;
  const Inputs& in;
  const Tile tile;
  const ForwardScratch& scratch;
  const Index tokens, rows, first_row;
  const Rows m;
};

inline Index forward_workspace(const Sizes& sizes, int threads) {
  const Tiling tiling(sizes, threads);
  return tiling.workers * scratch_bytes<ForwardScratch>(sizes, tiling);
}

inline void forward(const Problem& problem, float* out, char* workspace) {
  const Tiling tiling(problem.sizes, problem.threads);
  in_parallel(tiling.tiles, problem.threads, [&](Index tile, int worker) {
    const auto scratch = scratch_of<ForwardScratch>(worker, problem.sizes, tiling, workspace);
    ForwardTile(problem, tiling.tile(tile), scratch, out).run();
  });
}

}  // namespace capsroute::CAPSROUTE_ISA
