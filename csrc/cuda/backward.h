// Context-guided routing, backward: one block carries its tiles through the iterations in reverse.
// It leaves the factors of the weights' and capsules' gradients in `Gradients`.
#pragma once

#include "block.h"

namespace capsroute::gpu {

template <class Real, int D, Plan plan> class Backward : Block<Real, D, plan> {
  using Base = Block<Real, D, plan>;
  using Base::problem, Base::tiles;
  using typename Base::Patches, typename Base::Rows;

 public:
  CAPSROUTE_DEVICE Backward(const Problem& problem, const Gradients& grads, int slabs)
      : Base(problem, slabs), grads(grads) {}

  CAPSROUTE_DEVICE void run() {
    Patches d_m = this->load_vectors(grads.d_out, 0);
    this->start_copying_capsules();
    CAPSROUTE_UNROLL(1) for (int r = int(problem.sizes.iterations) - 1; r >= 0; r--) {
      update_backward(r, d_m);
      if (is_last(r)) this->wait_for_capsules();
      auto [d_q, d_z] = correlation_backward(r, aggregation_backward(r));
      if (r > 0) {
        this->put(1, d_z);
        this->store_vectors(grads.d_z, r - 1, d_z);
      }
      query_backward(r, d_q, d_m);
    }
    if (grads.d_m) this->store_vectors(grads.d_m, 0, d_m);
    else this->store_vectors(grads.d_context, 0, d_m);
  }

 private:
  struct Probes {
    Patches q, z;
  };

  CAPSROUTE_DEVICE bool is_last(int r) const { return r + 1 == problem.sizes.iterations; }

  CAPSROUTE_DEVICE PerRow recall(int p, int r, RowScalar which) const {
    PerRow x{};
    CAPSROUTE_EACH_ROW(h)
      if (tiles[p].is_valid(h)) x[h] = problem.tape.row_scalars[tiles[p].row(r, h) * kRowScalars + which];
    return x;
  }

  CAPSROUTE_DEVICE Patch couplings(int p, int r, const Slab& U, Index first) const {
    const PerRow b_max = recall(p, r, kMax), b_sum = recall(p, r, kSum);
    Patch c = tiles[p].load_scores(problem.tape.logits, r, first);
    CAPSROUTE_EACH(h, e) c[h][e] = tiles[p].coupling(c[h][e], b_max[h], b_sum[h], has_column(U, e));
    return c;
  }

  // Through m = dropout(m * gate), gate = W_v W_j s + gate_bias and z = gamma W_j^T W_j s.
  // The second operand holds d_z. Publishes d_s.
  CAPSROUTE_DEVICE void update_backward(int r, Patches& d_m) const {
    CAPSROUTE_EACH_TILE(p) tiles[p].drop_out(r, d_m[p]);
    Patches d_gate = this->load_vectors(problem.tape.m, r);
    const Patches gate = this->load_vectors(problem.tape.gate, r);
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH(h, e) d_gate[p][h][e] *= d_m[p][h][e], d_m[p][h][e] *= gate[p][h][e];
    this->store_vectors(grads.d_gate, r, d_gate);
    this->publish(d_gate);
    Patches d_s = this->add_times(Patches{}, 0, this->of_my_output(problem.in.gate_weight));
    if (!is_last(r)) d_s = this->add_times(d_s, 1, this->of_my_output(problem.in.gram_weight));
    this->store_vectors(grads.d_pooled, r, d_s);
    this->publish(d_s);
  }

  // d_w = U d_s. Returns its mean under c, which the softmax needs before it can begin.
  CAPSROUTE_DEVICE Rows aggregation_backward(int r) {
    Rows mean{};
    for (Index first = warp() * kColumns; first < problem.sizes.N; first += D) {
      CAPSROUTE_EACH_TILE(p) {
        const Slab U = this->my_capsules(p, first);
        Patch d_w[1] = {};
        this->add_scores(p, d_w, U, first);
        tiles[p].store_scores(grads.d_weights, 0, first, d_w[0]);
        const Patch c = couplings(p, r, U, first);
        CAPSROUTE_EACH(h, e) mean[p][h] += c[h][e] * d_w[0][h][e];
      }
    }
    return this->sum(mean);
  }

  // d_q = d_score U and d_z = d_agreement U.
  CAPSROUTE_DEVICE Probes correlation_backward(int r, const Rows& mean_d_w) const {
    PerTile<float, plan> alpha, beta;
    CAPSROUTE_EACH_TILE(p) {
      const float n = fmaxf(recall(p, r, kCount)[0], 1);
      alpha[p] = fast_power(n, -problem.options.alpha_power), beta[p] = fast_power(n, -problem.options.beta_power);
    }
    PerTile<Patch[2], plan> sums{};
    for (Index run = 0; run < problem.sizes.N; run += D) {
      if (const Index first = run + warp() * kColumns; first < problem.sizes.N)
        CAPSROUTE_EACH_TILE(p) scores_backward(p, r, first, alpha[p], beta[p], mean_d_w[p]);
      barrier();
      CAPSROUTE_EACH_TILE(p) this->add_weighted_capsules(p, sums[p], run);
      barrier();
    }
    Probes d;
    CAPSROUTE_EACH_TILE(p) d.q[p] = sums[p][0], d.z[p] = sums[p][1];
    return d;
  }

  // Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson), for one
  // slab. Its d_score and d_agreement become the operands.
  CAPSROUTE_DEVICE void scores_backward(int p, int r, Index first, float alpha, float beta,
                                        const PerRow& mean_d_w) const {
    const auto& tile = tiles[p];
    const bool logits_matter = r > 0 && !problem.options.softmax_over_outputs;
    const Slab U = this->my_capsules(p, first);
    const Patch pearson = tile.load_scores(problem.tape.pearson, r, first);
    Patch w = couplings(p, r, U, first), rho;
    Patch d_rho = tile.load_scores(grads.d_weights, 0, first), d_b{};
    if (logits_matter && !is_last(r)) d_b = tile.load_scores(grads.d_logits, 0, first);
    CAPSROUTE_EACH(h, e) {
      const float c = w[h][e], d_w = d_rho[h][e];
      if (logits_matter) d_b[h][e] += alpha * c * (d_w - mean_d_w[h]);
      rho[h][e] = tanh_of_correlation(pearson[h][e]);
      w[h][e] = alpha * c + beta * rho[h][e];
      d_rho[h][e] = beta * d_w;
    }
    tile.store_scores(grads.weights, r, first, w);
    if (logits_matter) tile.store_scores(grads.d_logits, 0, first, d_b);

    const Patch agreement = tile.load_scores(problem.tape.agreement, r, first);
    Patch &d_score = d_rho, &d_agreement = d_b;
    CAPSROUTE_EACH(h, e) {
      const float d_pearson = (d_rho[h][e] + d_b[h][e] * agreement[h][e]) * (1 - rho[h][e] * rho[h][e]);
      d_score[h][e] = d_pearson * tile.statistics(U, first, e).inverse_norm;
      d_agreement[h][e] = d_b[h][e] * rho[h][e];
    }
    if constexpr (kIsResident<plan>) add_to_norm_sums(p, r, first, d_score, pearson);
    tile.store_scores(grads.d_scores, r, first, d_score);
    if (r > 0) tile.store_scores(grads.d_agreement, r - 1, first, d_agreement);
    this->put(0, p, d_score), this->put(1, p, d_agreement);
  }

  // Each capsule's sum of d_score pearson. It cancels part of d_score^T q, so d_score is rounded as there.
  CAPSROUTE_DEVICE void add_to_norm_sums(int p, int r, Index first, const Patch& d_score, const Patch& pearson) const {
    const auto& tile = tiles[p];
    if (!grads.norm_sums || tile.tokens == 0) return;
    const Index row = tile.index * problem.sizes.J + tile.j;
    float& mine = grads.norm_sums[row * padded_scores(problem.sizes) + first + my_column() + lane() / 4];
    const float earlier = is_last(r) ? 0 : mine;
    Eight terms{};
    CAPSROUTE_EACH(h, e) terms[e] += rounded<Real>(d_score[h][e]) * pearson[h][e];
    mine = earlier + sum_over_rows(terms);
  }

  // Through q = (x - mean(x)) / |x - mean(x)| and x = W_m m + query_bias.
  CAPSROUTE_DEVICE void query_backward(int r, Patches& d_q, Patches& d_m) {
    this->centre(d_q);
    const Patches q = this->load_vectors(problem.tape.query, r);
    const Rows along_q = this->dot(q, d_q);
    CAPSROUTE_EACH_TILE(p) {
      const PerRow norm = recall(p, r, kQueryNorm);
      CAPSROUTE_EACH(h, e) d_q[p][h][e] = (d_q[p][h][e] - along_q[p][h] * q[p][h][e]) * norm[h];
    }
    this->store_vectors(grads.d_query, r, d_q);
    this->publish(d_q);
    d_m = this->add_times(d_m, 0, problem.in.query_weight);
  }

  const Gradients& grads;
};

template <class Real, int D, Plan plan>
CAPSROUTE_KERNEL(D, kRegistersOf<plan>)
void route_backward(Problem problem, Gradients grads, int slabs) {
  Backward<Real, D, plan>(problem, grads, slabs).run();
}

}  // namespace capsroute::gpu
