// Context-guided routing, backward: one tile goes through the iterations in reverse.
// d_x is the gradient of the loss with respect to x.
#pragma once

#include "routing.h"

namespace capsroute::CAPSROUTE_ISA::context {

inline bool converts_capsule_gradient(const Dimensions& sizes) {
  return sizes.wants_capsule_gradient && (sizes.has_bfloat16_capsules || sizes.features < sizes.Du);
}

// If so, no sum over tiles needs padded copies of the matrices' gradients in float32.
inline bool writes_matrices(const Tiling& tiling) { return tiling.tiles == 1; }

constexpr Index kMatrixRows = 48;

struct BackwardScratch {
  Samples samples;
  // For each iteration, a row for each of the tile's. d_projected is d_gate, and then the next d_z.
  Rows m, d_projected, d_votes, d_pooled, d_query, weights, d_scores, d_agreement;
  Rows d_m, d_logits, d_weights;
  Rows norm_sums;  // for each sample, the sum over rows of d_pearson * pearson
  // Over few capsules, for each (capsule, j).
  struct {
    Rows d_projected, d_votes, d_u;
  } capsules;
  const float **coefficients, **factors;  // of d_U's outer products
  Rows slabs;
  Rows blocks;  // For each split, kMatrixRows of a matrix's gradient, before they are converted.
  float* d_U;   // one sample's, before it is converted

  BackwardScratch(const Dimensions& sizes, const Tiling& tiling, Arena& arena) {
    const Index rows = tiling.most_rows, all = sizes.iterations * rows, N = round_up(sizes.N, kPadding);
    const Index pairs = sizes.has_few_capsules ? tiling.most_samples * sizes.N * sizes.J : 0;
    samples = Samples(sizes, tiling, arena);
    m = arena.rows(all, sizes.Dm);
    d_projected = arena.rows(all, sizes.Dm + sizes.Du);
    d_votes = arena.rows(sizes.has_few_capsules || sizes.is_folded() ? 0 : all, sizes.Dv);
    d_pooled = arena.rows(sizes.has_few_capsules ? 0 : all, sizes.Du);
    d_query = arena.rows(all, sizes.Du);
    weights = arena.rows(all, N);
    d_scores = arena.rows(all, N);
    d_agreement = arena.rows(all, N);
    d_m = arena.rows(rows, sizes.Dm);
    d_logits = arena.rows(rows, N);
    d_weights = arena.rows(rows, N);
    norm_sums = arena.rows(tiling.most_samples, N);
    capsules = {arena.rows(pairs, sizes.Dm + sizes.Du), arena.rows(pairs, sizes.Dv), arena.rows(pairs, sizes.Du)};
    coefficients = arena.take<const float*>(3 * all);
    factors = arena.take<const float*>(3 * all);
    d_U = arena.take<float>(converts_capsule_gradient(sizes) && !tiling.cuts_samples() ? sizes.N * sizes.Du : 0);
    if (writes_matrices(tiling))
      blocks = arena.rows(tiling.splits * kMatrixRows, max(sizes.Dv, max(sizes.Dm, sizes.Du)));
    else blocks = {};
    slabs = arena.rows(tiling.splits, min(kSlabFloats, 3 * max(all, pairs) * max(sizes.Dv, sizes.Dm + sizes.Du)));
  }
};

class BackwardTile : TileOfRows {
 public:
  BackwardTile(const Problem& problem, const Weights& weights, const Tile& tile, const BackwardScratch& scratch)
      : TileOfRows(problem, weights, tile, scratch.samples), scratch(scratch), d_m(scratch.d_m) {}

  void run(const float* d_out, float* d_context) const {
    replay();
    with_numbers(d_out, has_bfloat16_context, [&](const auto* numbers) {
      for (Index row = 0; row < rows; row++)
        widen(d_m(row), numbers + (first_row + row) * context_features, context_features);
    });
    for (Index r = iterations - 1; r >= 0; r--) {
      update_backward(r);
      if (!has_few_capsules)
        project_backward(tokens, of(scratch.d_projected, r), r + 1 < iterations, of(scratch.d_votes, r),
                         of(scratch.d_pooled, r));
      for_samples([&](Index p, int splits) { routing_backward(p, r, splits); });
      queries_backward(r);
    }
    add_up(d_m, rows, J, Dm);
    write_rows(d_context, tile.first_token, tokens, d_m.every(0, J));
    if (has_few_capsules) capsule_projection_backward();
  }

  void write_weight_gradients(const Gradients& sums, Write write) const {
    const Index all = iterations * rows;
    const Index queries = all - rows + tokens;
    const auto of_queries = [&](Rows x) { return [=](Index k) { return x(k < tokens ? k * J : k - tokens + rows); }; };
    outer_products(features, queries, context_features, of_queries(scratch.d_query), of_queries(scratch.m),
                   sums.query_weight, 0, write);
    if (write == Write::kReplace) {
      fill(sums.query_bias, Du, 0);
      fill(sums.gate_bias, Dm, 0);
    }
    for (Index k = 0; k < queries; k++) add(sums.query_bias, of_queries(scratch.d_query)(k), Du);
    for (Index row = 0; row < all; row++) add(sums.gate_bias, scratch.d_projected(row), Dm);

    if (!is_folded()) {  // d_W_v = d_gate^T v, over all outputs
      const auto v = [&](Index k) -> const float* {
        return has_few_capsules ? samples.votes(k) : kept(k / rows).vote(k % rows);
      };
      outer_products(context_features, has_few_capsules ? capsule_count() * J : all, vote_features,
                     has_few_capsules ? scratch.capsules.d_projected : scratch.d_projected, v, sums.gate_weight, 0,
                     write);
    }
    for (Index j = 0; j < J; j++) {
      if (has_few_capsules) {
        const Index count = capsule_count();
        write_projection_gradients(sums, j, count, iterations > 1 ? count : 0, scratch.capsules.d_projected,
                                   scratch.capsules.d_votes, samples.all(), samples.votes.every(j, J), write);
        continue;
      }
      for (Index r = 0, term = 0; r < iterations; r++) {
        const Record now = kept(r);
        for (Index row = j; row < rows; row += J, term++) {
          scratch.factors[term] = now.pooled(row);
          scratch.coefficients[term] = now.vote(row);
        }
      }
      write_projection_gradients(sums, j, iterations * tokens, (iterations - 1) * tokens, scratch.d_projected,
                                 scratch.d_votes, Listed<const float>{scratch.factors},
                                 Listed<const float>{scratch.coefficients}, write);
    }
  }

  // d_U = w^T d_s + d_score^T q + d_agreement^T z, and the part that flows through U's norms.
  void write_capsule_gradient(Index p, float* d_U, Write write) const {
    const Sample& sample = samples[p];
    Index terms = 0;
    const auto add_term = [&](const float* left, const float* right) {
      scratch.coefficients[terms] = left;
      scratch.factors[terms++] = right;
    };
    for (Index r = 0; r < iterations; r++) {
      const Record now = kept(r);
      for (Index row = p * sample_rows; row < (p + 1) * sample_rows; row += alike(r)) {
        if (!has_few_capsules) add_term(of(scratch.weights, r)(row), of(scratch.d_pooled, r)(row));
        add_term(of(scratch.d_scores, r)(row), now.query(row));
        if (r > 0) add_term(of(scratch.d_agreement, r)(row), now.z(row));
      }
    }
    for (Index i = 0; i < N && in.mask && write == Write::kReplace; i++)
      if (!in.mask[(tile.first_sample + p) * N + i]) fill(d_U + i * Du, Du, 0);

    const auto d_u = [&](Index i) { return d_U + samples.place(sample, i) * Du; };
    in_splits(sample.n, tile.splits, [&](Index begin, Index some, Index split) {
      // A block of d_U stays in L2 from its first write to its last.
      for_chunks(some, max<Index>(64 * 1024 / Du, 96), [&](Index offset, Index count) {
        const Index first = begin + offset;
        transposed_product(count, terms, Du, part_of(Listed<const float>{scratch.coefficients}, 0, first),
                           Listed<const float>{scratch.factors}, part_of(d_u, first, 0), write, scratch.slabs(split));
        for (Index i = first; i < first + count; i++) {
          const float inverse_norm = sample.inverse_norms[i], mean = sample.means[i], *u = sample.capsules[i];
          const float pull = -scratch.norm_sums(p)[i] * inverse_norm * inverse_norm;
          float* to = d_u(i);
          for (Index d = 0; d < Du; d += kLanes) store(to + d, load(to + d) + pull * (load(u + d) - mean));
          for (Index j = 0; j < J && has_few_capsules; j++)
            add(to, scratch.capsules.d_u((sample.first + i) * J + j), Du);
        }
      });
    });
  }

 private:
  Rows of(Rows all, Index r) const { return all.every(r * rows); }

  // At first, a token's J rows have the same q, w and s. The first of them then takes the gradients of all.
  Index alike(Index r) const { return r ? 1 : J; }
  static void add_up(Rows x, Index count, Index alike, Index width) {
    for (Index row = 0; row < count && alike > 1; row++)
      if (row % alike) add(x(row - row % alike), x(row), width);
  }

  // A^T B goes to matrix j of a stack, which is the caller's own or else padded.
  template <class A, class B>
  void outer_products(Index height, Index terms, Index width, A a, B b, float* stack, Index j, Write write) const {
    const Index padded_height = round_up(height, kPadding), columns = round_up(width, kPadding);
    const bool converts = scratch.blocks.first && (has_bfloat16_weights || height < padded_height || width < columns);
    in_splits(padded_height, tile.splits, [&](Index begin, Index count, Index split) {
      const Index step = converts ? kMatrixRows : count, end = min(begin + count, height);
      for (Index first = begin; first < end; first += step) {
        const Rows c = converts ? scratch.blocks.every(split * kMatrixRows)
                                : Rows{stack, columns}.every(j * padded_height + first);
        transposed_product(min(step, begin + count - first), terms, columns, part_of(a, 0, first), b, c, write,
                           scratch.slabs(split));
        for (Index row = first; row < min(first + step, end) && converts; row++)
          with_numbers(stack, has_bfloat16_weights,
                       [&](auto* to) { convert(to + (j * height + row) * width, c(row - first), width); });
      }
    });
  }

  // Rebuilds each iteration's m and c from the tape, which takes no matrix product.
  // c waits where its w will go, and d_logits holds the logits meanwhile.
  void replay() const {
    read_context(scratch.m);
    if (has_few_capsules) {
      read_all();
      for_kept_projections([](const float* tape, Index, Rows to, Index count, Index width) {
        for (Index i = 0; i < count; i++) copy(to(i), tape + i * width, width);
      });
    } else {
      for_samples([&](Index p, int splits) { read(p, splits); });
    }
    for (Index r = 0; r < iterations; r++) {
      const Record now = kept(r);
      for (Index row = 0; row < rows; row += J)
        couple(problem, samples[row / sample_rows], r, now.from(row), scratch.d_logits.every(row),
               of(scratch.weights, r).every(row));
      for (Index row = 0; row < rows && r + 1 < iterations; row++) {
        const float *m = of(scratch.m, r)(row), *gate = now.gate(row);
        float* next = of(scratch.m, r + 1)(row);
        for (Index d = 0; d < Dm; d += kLanes) store(next + d, load(m + d) * load(gate + d));
        drop_out(problem, r, first_row + row, next);
      }
    }
    fill(scratch.norm_sums.first, tile.samples * scratch.norm_sums.stride, 0);
    fill(scratch.d_logits.first, rows * scratch.d_logits.stride, 0);
  }

  // Through m = dropout(m * gate).
  void update_backward(Index r) const {
    const Rows gates = kept(r).gate;
    for (Index row = 0; row < rows; row++) {
      const float *m = of(scratch.m, r)(row), *gate = gates(row);
      float *d_gate = of(scratch.d_projected, r)(row), *d_x = d_m(row);
      drop_out(problem, r, first_row + row, d_x);
      for (Index d = 0; d < Dm; d += kLanes) {
        const Vec d_product = load(d_x + d);
        store(d_gate + d, d_product * load(m + d));
        store(d_x + d, d_product * load(gate + d));
      }
      if (has_few_capsules && r > 0 && r + 1 == iterations) fill(d_gate + Dm, Du, 0);
    }
  }

  // Through gate = W_v W_j s and z = gamma W_j^T W_j s. Unfolded, it leaves gamma d_z in place of d_z.
  void project_backward(Index count, Rows d_projected, bool has_z, Rows d_votes, Rows d_s) const {
    for (Index row = 0; row < count * J && has_z && !is_folded(); row++) scale(d_projected(row) + Dm, in.gamma, Du);
    for (Index j = 0; j < J; j++) {
      const Rows d_gate = d_projected.every(j, J), d_x = (is_folded() ? d_s : d_votes).every(j, J);
      if (has_z) weights.gram.multiply_rows(count, d_gate.from_column(Dm), j, d_x);
      weights.gate.multiply_rows(count, d_gate, is_folded() ? j : 0, d_x, has_z ? Write::kAdd : Write::kReplace);
      if (!is_folded()) weights.vote.multiply_rows(count, d_x, j, d_s.every(j, J));
    }
  }

  // Of `count` rows s and v of output j, the first `with_z` have a z.
  template <class V>
  void write_projection_gradients(const Gradients& sums, Index j, Index count, Index with_z, Rows d_projected,
                                  Rows d_votes, Listed<const float> s, V v, Write write) const {
    const Rows d_gate = d_projected.every(j, J), d_z = d_gate.from_column(Dm);
    if (is_folded()) {
      outer_products(context_features, count, features, d_gate, s, sums.gate_weight, j, write);
      outer_products(features, with_z, features, d_z, s, sums.gram_weight, j, write);
      return;
    }
    // d_W_j = d_v^T s + v^T gamma d_z
    const auto left = [&](Index k) -> const float* { return k < count ? d_votes(k * J + j) : v(k - count); };
    const auto right = [&](Index k) -> const float* { return k < count ? s(k) : d_z(k - count); };
    outer_products(vote_features, count + with_z, features, left, right, sums.vote_weight, j, write);
  }

  // Over few capsules, each one's d_gate and d_z are the sums of the rows', weighted by w.
  void capsule_projection_backward() const {
    const Index each = tile.tokens_per_sample;
    for (Index p = 0; p < tile.samples; p++) {
      for (Index j = 0; j < J; j++) {
        const auto terms = [&](Rows all) {
          return [=](Index k) { return of(all, k / each)(p * sample_rows + k % each * J + j); };
        };
        transposed_product(samples[p].n, iterations * each, projected_width(), terms(scratch.weights),
                           terms(scratch.d_projected), scratch.capsules.d_projected.every(samples[p].first * J + j, J),
                           Write::kReplace, scratch.slabs(0));
      }
    }
    project_backward(capsule_count(), scratch.capsules.d_projected, iterations > 1, scratch.capsules.d_votes,
                     scratch.capsules.d_u);
  }

  // Through s = w U, w = alpha c + beta rho, b += rho * agreement and rho = tanh(pearson).
  void routing_backward(Index p, Index r, int splits) const {
    const Sample& sample = samples[p];
    const Index first = p * sample_rows, n = sample.n;
    const Record now = kept(r).from(first);
    const auto mine = [&](Rows all) { return of(all, r).every(first); };
    const Rows d_w = scratch.d_weights.every(first), d_b = scratch.d_logits.every(first);
    const Rows w = mine(scratch.weights), d_score = mine(scratch.d_scores), d_agreement = mine(scratch.d_agreement);
    const Index step = alike(r), count = sample_rows / step;

    if (!has_few_capsules) {
      add_up(mine(scratch.d_pooled), sample_rows, step, Du);
      sample.score(count, Du, mine(scratch.d_pooled).every(0, step), d_w.every(0, step), splits);
    }
    for (Index j = 0; j < J && has_few_capsules; j++)
      dot_products(tile.tokens_per_sample, n, r + 1 < iterations ? Dm + Du : Dm, mine(scratch.d_projected).every(j, J),
                   samples.projected.every(sample.first * J + j, J), d_w.every(j, J));
    for (Index row = 0; row < sample_rows; row++) fill(d_w(row) + n, sample.padded_n - n, 0);
    if (has_few_capsules) add_up(d_w, sample_rows, step, sample.padded_n);
    for (Index row = 0; row < sample_rows && r > 0; row += J)
      softmax_backward(J, sample.padded_n, problem.options.softmax_over_outputs, w.every(row), sample.alpha,
                       d_w.every(row), d_b.every(row));

    float* norm_sums = scratch.norm_sums(p);
    for (Index row = 0; row < sample_rows; row += step) {
      for (Index i = 0; i < sample.padded_n; i += kLanes) {
        const Vec pearson = load(now.pearson(row) + i), rho = tanh_of_correlation(pearson);
        Vec d_rho = sample.beta * load(d_w(row) + i);
        if (r > 0) {
          d_rho += load(d_b(row) + i) * load(now.agreement(row) + i);
          store(d_agreement(row) + i, load(d_b(row) + i) * rho);
        }
        const Vec d_pearson = d_rho * (1.f - rho * rho);
        store(d_score(row) + i, d_pearson * load(sample.inverse_norms + i));
        store(norm_sums + i, load(norm_sums + i) + d_pearson * pearson);
        store(w(row) + i, sample.alpha * load(w(row) + i) + sample.beta * rho);
      }
      for (Index j = 1; j < step && has_few_capsules; j++) copy(w(row + j), w(row), sample.padded_n);
    }
    const Rows d_z = of(scratch.d_projected, max<Index>(r - 1, 0)).every(first).from_column(Dm);
    const Interleaved d_scores{d_score.every(0, step), d_agreement, r > 0};
    const Interleaved d_probes{mine(scratch.d_query).every(0, step), d_z, r > 0};
    sample.weighted_sums(d_scores.count(count), features, d_scores, d_probes, splits);
  }

  // Through q = (x - mean(x)) / |x - mean(x)| and x = W_m m + query_bias.
  void queries_backward(Index r) const {
    const Record now = kept(r);
    const Rows d_query = of(scratch.d_query, r);
    for (Index row = 0; row < rows; row += alike(r)) {
      const float* q = now.query(row);
      float* d_q = d_query(row);
      const float mean = sum(d_q, Du) / float(features), inverse_norm = *now.query_norm(row);
      for (Index d = 0; d < Du; d += kLanes) store(d_q + d, load(d_q + d) - mean);
      const float along_q = dot(q, d_q, Du);
      for (Index d = 0; d < Du; d += kLanes) store(d_q + d, (load(d_q + d) - along_q * load(q + d)) * inverse_norm);
      clear_padding(d_q, features);
    }
    weights.query.multiply_rows(rows / alike(r), d_query.every(0, alike(r)), 0, d_m.every(0, alike(r)), Write::kAdd);
  }

  const BackwardScratch& scratch;
  const Rows d_m;
};

}  // namespace capsroute::CAPSROUTE_ISA::context
