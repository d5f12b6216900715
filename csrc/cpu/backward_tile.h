// Context-guided routing, backward: one tile goes through the iterations in reverse.
// d_x is the gradient of the loss with respect to x.
#pragma once

#include "routing.h"

namespace capsroute::CAPSROUTE_ISA {

// d_U is a sum of outer products, three for each row and iteration:
// w with d_s, d_score with q, and (after the first iteration) d_agreement with z.
enum Term { kAgreementTerm = -1, kWeightTerm = 0, kScoreTerm = 1 };
constexpr Index terms_per_row(Index iterations) { return 3 * iterations - 1; }

struct BackwardScratch {
  Pictures pictures;
  Rows m, d_gate, d_pooled, d_query, d_z;  // for each iteration, a row for each of the tile's
  Rows d_m, d_logits, d_weights;
  Rows coefficients;     // the outer products' left factors
  const float** factors;  // and their right ones
  Rows norm_shares;      // for each picture, the sum over rows of d_pearson * pearson
  float** d_capsule_rows;

  BackwardScratch(const Sizes& sizes, const Tiling& tiling, Arena& arena) {
    const Index rows = tiling.most_rows, all = sizes.iterations * rows;
    const Index N = round_up(sizes.N, kPadding), terms = rows * terms_per_row(sizes.iterations);
    pictures = Pictures(tiling.most_pictures, sizes.N, arena);
    m = arena.rows(all, sizes.Dm);
    d_gate = arena.rows(all, sizes.Dm);
    d_pooled = arena.rows(all, sizes.Du);
    d_query = arena.rows(all, sizes.Du);
    d_z = arena.rows(all, sizes.Du);
    d_m = arena.rows(rows, sizes.Dm);
    d_logits = arena.rows(rows, N);
    d_weights = arena.rows(rows, N);
    coefficients = arena.rows(terms, N);
    factors = arena.take<const float*>(terms);
    norm_shares = arena.rows(tiling.most_pictures, N);
    d_capsule_rows = arena.take<float*>(sizes.N);
  }
};

class BackwardTile : Sizes {
 public:
  BackwardTile(const Problem& problem, const Tile& tile, const BackwardScratch& scratch)
      : Sizes(problem.sizes), problem(problem), in(problem.in), tile(tile), scratch(scratch),
        tokens(tile.tokens()), rows(tokens * J), first_row(tile.first_token * J),
        picture_rows(tile.tokens_per_picture * J), d_m(scratch.d_m) {}

  void run(const float* d_out, float* d_context) const {
    replay();
    for (Index row = 0; row < rows; row++) copy(d_m(row), d_out + (first_row + row) * Dm, Dm);
    for (Index r = iterations - 1; r >= 0; r--) {
      undo_update(r);
      for (Index p = 0; p < tile.pictures; p++) undo_routing(p, r);
      undo_queries(r);
    }
    for (Index row = 0; row < rows; row++)
      (row % J ? add : copy)(d_context + (tile.first_token + row / J) * Dm, d_m(row), Dm);
  }

  void add_weight_gradients(const Gradients& sums) const {
    const Index all = iterations * rows;
    add_transposed_product(Du, all, Dm, scratch.d_query, scratch.m, Rows{sums.query_weight, Dm});
    for (Index row = 0; row < all; row++) {
      add(sums.query_bias, scratch.d_query(row), Du);
      add(sums.gate_bias, scratch.d_gate(row), Dm);
    }
    const Listed<const float> s{scratch.factors};
    for (Index j = 0; j < J; j++) {
      for (Index r = 0; r < iterations; r++) {
        const Rows pooled = record_of(r).pooled.every(j, J);
        for (Index t = 0; t < tokens; t++) scratch.factors[r * tokens + t] = pooled(t);
      }
      add_transposed_product(Dm, iterations * tokens, Du, scratch.d_gate.every(j, J), s,
                             Rows{sums.gate_weight + j * Dm * Du, Du});
      add_transposed_product(Du, (iterations - 1) * tokens, Du, scratch.d_z.every(rows + j, J), s,
                             Rows{sums.gram_weight + j * Du * Du, Du});
    }
  }

  // d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part that flows through U's norms.
  void write_capsule_gradient(Index p, float* d_U, Write write) const {
    const Picture& picture = scratch.pictures[p];
    const Index b = tile.first_picture + p, per_row = terms_per_row(iterations);
    for (Index r = 0; r < iterations; r++) {
      const Record now = record_of(r).from(p * picture_rows);
      for (Index row = 0; row < picture_rows; row++) {
        const float** factors = scratch.factors + row * per_row + 3 * r;
        factors[kWeightTerm] = of_iteration(scratch.d_pooled, r)(p * picture_rows + row);
        factors[kScoreTerm] = now.query(row);
        if (r > 0) factors[kAgreementTerm] = now.z(row);
      }
    }
    for (Index i = 0, present = 0; i < N; i++) {
      if (!in.mask || in.mask[b * N + i]) scratch.d_capsule_rows[present++] = d_U + i * Du;
      else if (write == Write::kReplace) fill(d_U + i * Du, Du, 0);
    }
    // A block of d_U stays in L2 from its first write to its last.
    const Index block = max<Index>(round_up(32 * 1024 / Du, 6), 48);
    for (Index first = 0; first < picture.n; first += block) {
      const Index count = min(block, picture.n - first);
      for (Index i = first; i < first + count; i++) {
        const float inverse_norm = picture.inverse_norms[i], mean = picture.means[i];
        const float pull = -scratch.norm_shares(p)[i] * inverse_norm * inverse_norm;
        const float* u = picture.capsules[i];
        float* d_u = scratch.d_capsule_rows[i];
        for (Index d = 0; d < Du; d += kLanes) {
          const Vec through_norm = pull * (load(u + d) - mean);
          store(d_u + d, write == Write::kAdd ? load(d_u + d) + through_norm : through_norm);
        }
      }
      const Rows left{scratch.coefficients(p * picture_rows * per_row) + first, scratch.coefficients.stride};
      add_transposed_product(count, picture_rows * per_row, Du, left, Listed<const float>{scratch.factors},
                             Listed<float>{scratch.d_capsule_rows + first});
    }
  }

 private:
  Record record_of(Index r) const { return record(problem.tape, *this, r).from(first_row); }
  Rows of_iteration(Rows all, Index r) const { return all.every(r * rows); }

  Rows coefficients(Term term, Index r, Index row) const {
    const Index per_row = terms_per_row(iterations);
    return scratch.coefficients.every(row * per_row + 3 * r + term, per_row);
  }

  // Rebuilds each iteration's m and c from the tape, which takes no matrix product.
  // c waits where its w will go, and d_logits holds the logits meanwhile.
  void replay() const {
    for (Index row = 0; row < rows; row++)
      copy(scratch.m(row), in.context + (tile.first_token + row / J) * Dm, Dm);
    for (Index p = 0; p < tile.pictures; p++) {
      const Picture& picture = scratch.pictures.read(p, problem, tile.first_picture + p);
      fill(scratch.norm_shares(p), picture.padded_n, 0);
    }
    for (Index r = 0; r < iterations; r++) {
      const Record now = record_of(r);
      for (Index row = 0; row < rows; row += J)
        couple(problem, scratch.pictures[row / picture_rows], r, now.from(row),
               scratch.d_logits.every(row), coefficients(kWeightTerm, r, row));
      for (Index row = 0; row < rows && r + 1 < iterations; row++) {
        const float* m = of_iteration(scratch.m, r)(row);
        float* next = of_iteration(scratch.m, r + 1)(row);
        for (Index d = 0; d < Dm; d += kLanes) store(next + d, load(m + d) * load(now.gate(row) + d));
        drop_out(problem, r, first_row + row, next);
      }
    }
    fill(scratch.d_logits.first, rows * scratch.d_logits.stride, 0);
  }

  // Through m = dropout(m * gate), gate = W_v W_j s + gate_bias and z = gamma W_j^T W_j s.
  void undo_update(Index r) const {
    const Rows m = of_iteration(scratch.m, r), gate = record_of(r).gate;
    const Rows d_gate = of_iteration(scratch.d_gate, r);
    for (Index row = 0; row < rows; row++) {
      drop_out(problem, r, first_row + row, d_m(row));
      for (Index d = 0; d < Dm; d += kLanes) {
        const Vec d_product = load(d_m(row) + d);
        store(d_gate(row) + d, d_product * load(m(row) + d));
        store(d_m(row) + d, d_product * load(gate(row) + d));
      }
    }
    for (Index j = 0; j < J; j++) {
      const Rows d_s = of_iteration(scratch.d_pooled, r).every(j, J);
      multiply(tokens, Dm, Du, d_gate.every(j, J), matrix(in.gate_weight, j, Dm, Du), d_s, Write::kReplace);
      if (r + 1 < iterations)
        multiply(tokens, Du, Du, of_iteration(scratch.d_z, r + 1).every(j, J),
                 matrix(in.gram_weight, j, Du, Du), d_s, Write::kAdd);
    }
  }

  // Through s = w U, w = alpha c + beta rho, b += rho * agreement and rho = tanh(pearson).
  void undo_routing(Index p, Index r) const {
    const Picture& picture = scratch.pictures[p];
    const Index first = p * picture_rows, n = picture.n;
    const Record now = record_of(r).from(first);
    const Rows d_w = scratch.d_weights, d_b = scratch.d_logits.every(first);
    const Rows w = coefficients(kWeightTerm, r, first), d_score = coefficients(kScoreTerm, r, first);
    const Rows d_agreement = r > 0 ? coefficients(kAgreementTerm, r, first) : Rows{};

    dot_products(picture_rows, n, Du, of_iteration(scratch.d_pooled, r).every(first), picture.U(), d_w);
    for (Index row = 0; row < picture_rows; row++) fill(d_w(row) + n, picture.padded_n - n, 0);
    for (Index row = 0; row < picture_rows && r > 0; row += J)
      undo_softmax(J, picture.padded_n, problem.options.softmax_over_outputs, w.every(row),
                   picture.alpha, d_w.every(row), d_b.every(row));

    float* norm_shares = scratch.norm_shares(p);
    for (Index row = 0; row < picture_rows; row++) {
      for (Index i = 0; i < picture.padded_n; i += kLanes) {
        const Vec pearson = load(now.pearson(row) + i), rho = tanh_of_correlation(pearson);
        Vec d_rho = picture.beta * load(d_w(row) + i);
        if (r > 0) {
          d_rho += load(d_b(row) + i) * load(now.agreement(row) + i);
          store(d_agreement(row) + i, load(d_b(row) + i) * rho);
        }
        const Vec d_pearson = d_rho * (1.f - rho * rho);
        store(d_score(row) + i, d_pearson * load(picture.inverse_norms + i));
        store(norm_shares + i, load(norm_shares + i) + d_pearson * pearson);
        store(w(row) + i, picture.alpha * load(w(row) + i) + picture.beta * rho);
      }
    }
    const Interleaved d_scores{d_score, d_agreement, r > 0};
    const Interleaved d_probes{of_iteration(scratch.d_query, r).every(first),
                               of_iteration(scratch.d_z, r).every(first), r > 0};
    multiply(d_scores.count(picture_rows), n, Du, d_scores, picture.U(), d_probes, Write::kReplace);
  }

  // Through q = (x - mean(x)) / |x - mean(x)| and x = W_m m + query_bias.
  void undo_queries(Index r) const {
    const Record now = record_of(r);
    const Rows d_query = of_iteration(scratch.d_query, r);
    for (Index row = 0; row < rows; row++) {
      const float* q = now.query(row);
      float* d_q = d_query(row);
      const float mean = moments(d_q, features, 0).mean, inverse_norm = *now.query_norm(row);
      for (Index d = 0; d < Du; d += kLanes) store(d_q + d, load(d_q + d) - mean);
      const float along_q = dot(q, d_q, Du);
      for (Index d = 0; d < Du; d += kLanes)
        store(d_q + d, (load(d_q + d) - along_q * load(q + d)) * inverse_norm);
      fill(d_q + features, Du - features, 0);
    }
    multiply(rows, Du, Dm, d_query, matrix(in.query_weight, 0, Du, Dm), d_m, Write::kAdd);
  }

  const Problem& problem;
  const Inputs& in;
  const Tile tile;
  const BackwardScratch& scratch;
  const Index tokens, rows, first_row, picture_rows;
  const Rows d_m;
};

}  // namespace capsroute::CAPSROUTE_ISA
