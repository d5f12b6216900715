// Context-guided routing, backward: one block carries a tile through the iterations in reverse.
// It leaves the factors of the weights' and capsules' gradients in `Gradients`.
#pragma once

#include "tile.h"

namespace capsroute::gpu {

template <class Real, int D> class Backward : Tile<Real, D> {
  using Tile<Real, D>::problem, Tile<Real, D>::picture;

 public:
  CAPSROUTE_DEVICE Backward(const Problem& problem, const Gradients& grads, Shared<D>& shared)
      : Tile<Real, D>(problem, shared), grads(grads) {}

  CAPSROUTE_DEVICE void run() {
    Patch d_m = this->load_vectors(grads.d_out, 0);
    CAPSROUTE_UNROLL(1) for (int r = int(problem.sizes.iterations) - 1; r >= 0; r--) {
      undo_update(r, d_m);
      Patch d_probes[2] = {};  // of q and of z
      undo_correlation(r, undo_aggregation(r), d_probes);
      if (r > 0) {
        this->put(1, d_probes[1]);
        this->store_vectors(grads.d_z, r - 1, d_probes[1]);
      }
      undo_query(r, d_probes[0], d_m);
    }
    this->store_vectors(grads.d_context, 0, d_m);
  }

 private:
  CAPSROUTE_DEVICE bool is_last(int r) const { return r + 1 == problem.sizes.iterations; }

  CAPSROUTE_DEVICE PerRow recall(int r, RowScalar which) const {
    PerRow x{};
    CAPSROUTE_EACH_ROW(h)
      if (this->is_live(h)) x[h] = problem.tape.row_scalars[this->row(r, h) * kRowScalars + which];
    return x;
  }

  CAPSROUTE_DEVICE Patch couplings(int r, const Slab& U, Index first) const {
    const PerRow top = recall(r, kTop), total = recall(r, kTotal);
    Patch c = this->load_scores(problem.tape.logits, r, first);
    CAPSROUTE_EACH(h, e) c[h][e] = this->coupling(c[h][e], top[h], total[h], has_column(U, e));
    return c;
  }

  // Through m = dropout(m * gate), gate = W_v W_j s + gate_bias and z = gamma W_j^T W_j s.
  // The second operand holds d_z. Publishes d_s.
  CAPSROUTE_DEVICE void undo_update(int r, Patch& d_m) const {
    this->drop_out(r, d_m);
    Patch d_gate = this->load_vectors(problem.tape.m, r);
    const Patch gate = this->load_vectors(problem.tape.gate, r);
    CAPSROUTE_EACH(h, e) d_gate[h][e] *= d_m[h][e], d_m[h][e] *= gate[h][e];
    this->store_vectors(grads.d_gate, r, d_gate);
    this->publish(d_gate);
    Patch d_s = this->add_times(Patch{}, 0, problem.in.gate_weight + this->j * D * D);
    if (!is_last(r)) d_s = this->add_times(d_s, 1, problem.in.gram_weight + this->j * D * D);
    this->store_vectors(grads.d_pooled, r, d_s);
    this->publish(d_s);
  }

  // d_w = U d_s. Returns its mean under c, which the softmax needs before it can begin.
  CAPSROUTE_DEVICE PerRow undo_aggregation(int r) {
    PerRow mean{};
    for (Index first = warp() * kColumns; first < problem.sizes.N; first += D) {
      const Slab U = capsules_from(problem, picture, first);
      Patch d_w[1] = {};
      add_dot_products<Real, D>(d_w, this->shared.operand, U);
      this->store_scores(grads.d_weights, 0, first, d_w[0]);
      const Patch c = couplings(r, U, first);
      CAPSROUTE_EACH(h, e) mean[h] += c[h][e] * d_w[0][h][e];
    }
    return this->sum(mean);
  }

  // Through w = alpha c + beta rho, c = softmax(b), b += rho (u . z) and rho = tanh(pearson).
  CAPSROUTE_DEVICE void undo_correlation(int r, const PerRow& mean_d_w, Patch (&d_probes)[2]) const {
    const float n = fmaxf(recall(r, kCount)[0], 1);
    const float alpha = fast_power(n, -problem.options.alpha_power), beta = fast_power(n, -problem.options.beta_power);
    const bool logits_matter = r > 0 && !problem.options.softmax_over_outputs;
    for (Index run = 0; run < problem.sizes.N; run += D) {
      if (const Index first = run + warp() * kColumns; first < problem.sizes.N) {
        const Slab U = capsules_from(problem, picture, first);
        Patch rho = this->load_scores(problem.tape.pearson, r, first), w = couplings(r, U, first);
        Patch d_rho = this->load_scores(grads.d_weights, 0, first), d_b{};
        if (logits_matter && !is_last(r)) d_b = this->load_scores(grads.d_logits, 0, first);
        CAPSROUTE_EACH(h, e) {
          const float c = w[h][e], d_w = d_rho[h][e];
          if (logits_matter) d_b[h][e] += alpha * c * (d_w - mean_d_w[h]);
          rho[h][e] = tanh_of_correlation(rho[h][e]);
          w[h][e] = alpha * c + beta * rho[h][e];
          d_rho[h][e] = beta * d_w;
        }
        this->store_scores(grads.weights, r, first, w);
        if (logits_matter) this->store_scores(grads.d_logits, 0, first, d_b);

        const Patch agreement = this->load_scores(problem.tape.agreement, r, first);
        Patch &d_score = d_rho, &d_agreement = d_b;
        CAPSROUTE_EACH(h, e) {
          const float d_pearson = (d_rho[h][e] + d_b[h][e] * agreement[h][e]) * (1 - rho[h][e] * rho[h][e]);
          d_score[h][e] = d_pearson * this->statistics(U, first, e).inverse_norm;
          d_agreement[h][e] = d_b[h][e] * rho[h][e];
        }
        this->store_scores(grads.d_scores, r, first, d_score);
        if (r > 0) this->store_scores(grads.d_agreement, r - 1, first, d_agreement);
        this->put(0, d_score), this->put(1, d_agreement);
      }
      barrier();
      this->add_weighted_capsules(d_probes, run);
      barrier();
    }
  }

  // Through q = (x - mean(x)) / |x - mean(x)| and x = W_m m + query_bias.
  CAPSROUTE_DEVICE void undo_query(int r, Patch& d_q, Patch& d_m) {
    this->centre(d_q);
    const Patch q = this->load_vectors(problem.tape.query, r);
    const PerRow along_q = this->dot(q, d_q), norm = recall(r, kQueryNorm);
    CAPSROUTE_EACH(h, e) d_q[h][e] = (d_q[h][e] - along_q[h] * q[h][e]) * norm[h];
    this->store_vectors(grads.d_query, r, d_q);
    this->publish(d_q);
    d_m = this->add_times(d_m, 0, problem.in.query_weight);
  }

  const Gradients& grads;
};

template <class Real, int D> CAPSROUTE_KERNEL(D) void undo_route(Problem problem, Gradients grads) {
  CAPSROUTE_SHARED(Shared<D>, shared);
  Backward<Real, D>(problem, grads, shared).run();
}

}  // namespace capsroute::gpu
