// Context-guided routing, forward: one block carries its tiles through all iterations.
#pragma once

#include "block.h"

namespace capsroute::gpu {

template <class Real, int D, Plan plan> class Forward : Block<Real, D, plan> {
  using Base = Block<Real, D, plan>;
  using Base::problem, Base::tiles;
  using typename Base::Patches, typename Base::Rows;

 public:
  using Base::Base;

  CAPSROUTE_DEVICE void run(Bits* out) {
    const auto& in = problem.in;
    const Tape& tape = problem.tape;
    Patches m{};
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH_ROW(h)
        if (tiles[p].is_valid(h))
          m[p][h] = load_eight<Real>(in.context + (tiles[p].first_token + my_row(h)) * D + feature(0));
    this->start_copying_capsules();

    CAPSROUTE_UNROLL(1) for (int r = 0; r < problem.sizes.iterations; r++) {
      this->store_vectors(tape.m, r, m);
      const Rows query_sum = publish_query(r, m);
      if (r == 0) this->wait_for_capsules(), this->measure_samples();
      const Softmax softmax = correlate(r, query_sum);
      const Patches s = aggregate(r, softmax);
      this->store_vectors(tape.pooled, r, s);

      // m = dropout(m * (W_v W_j s + gate_bias)), and the next iteration's z = gamma W_j^T W_j s.
      this->publish(s);
      Patches gate = this->times_transposed(this->of_my_output(in.gate_weight));
      const Eight bias = load_eight<Real>(in.gate_bias + feature(0));
      CAPSROUTE_EACH_TILE(p)
        CAPSROUTE_EACH(h, e) m[p][h][e] *= gate[p][h][e] += bias[e];
      CAPSROUTE_EACH_TILE(p) tiles[p].drop_out(r, m[p]);
      this->store_vectors(tape.gate, r, gate);
      if (r + 1 < problem.sizes.iterations) {
        if constexpr (kIsResident<plan>)
          barrier();  // Or nvcc holds all of s in registers, and has none to load weights.
        const Patches z = this->times_transposed(this->of_my_output(in.gram_weight));
        this->put(1, z);
        this->store_vectors(tape.z, r, z);
      }
    }
    this->store_vectors(out, 0, m);
  }

 private:
  struct Softmax {
    Rows b_max, b_sum;
  };
  PerTile<float, plan> count{};  // of the capsules that are present

  // Without a tape, the scores of all iterations share one slot.
  CAPSROUTE_DEVICE int slot(int r) const { return problem.tape.m ? r : 0; }

  CAPSROUTE_DEVICE void record(int p, int r, RowScalar which, const PerRow& x) const {
    CAPSROUTE_EACH_ROW(h)
      if (problem.tape.row_scalars && tiles[p].is_valid(h) && feature(0) == 0)
        problem.tape.row_scalars[tiles[p].row(r, h) * kRowScalars + which] = x[h];
  }

  // q = W_m m + query_bias, centred and of unit length. Returns its sum as rounded, which would be
  // 0 but for the rounding, and which capsules of a large mean would magnify.
  CAPSROUTE_DEVICE Rows publish_query(int r, const Patches& m) {
    this->publish(m);
    Patches q = this->times_transposed(problem.in.query_weight);
    const Eight bias = load_eight<Real>(problem.in.query_bias + feature(0));
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH(h, e) q[p][h][e] += bias[e];
    this->centre(q);
    Rows norm = this->dot(q, q), rounded_sum{};
    CAPSROUTE_EACH_TILE(p) {
      CAPSROUTE_EACH_ROW(h) norm[p][h] = inverse_norm(norm[p][h], problem.options.eps);
      CAPSROUTE_EACH(h, e) {
        q[p][h][e] *= norm[p][h];
        rounded_sum[p][h] += rounded<Real>(q[p][h][e]);
      }
      record(p, r, kQueryNorm, norm[p]);
    }
    this->store_vectors(problem.tape.query, r, q);
    this->put(0, q);
    return this->sum(rounded_sum);
  }

  // Scores every capsule, and returns the softmax's max and sum.
  CAPSROUTE_DEVICE Softmax correlate(int r, const Rows& query_sum) {
    Rows b_max, b_sum{}, n{};
    CAPSROUTE_EACH_TILE(p) b_max[p] = {{kLowest, kLowest}};
    for (Index first = warp() * kColumns; first < problem.sizes.N; first += D) {
      CAPSROUTE_EACH_TILE(p) {
        const Slab U = this->my_capsules(p, first);
        score_slab(p, r, U, first, query_sum[p], b_max[p], b_sum[p]);
        n[p][1] = n[p][0] += count_bits(U.present >> my_column() & 0xff);
      }
    }
    const Rows row_max = this->max(b_max);
    if (r == 0) {
      n = this->sum(n);
      CAPSROUTE_EACH_TILE(p) count[p] = n[p][0];
    }
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH_ROW(h) b_sum[p][h] *= fast_exp(b_max[p][h] - row_max[p][h]);
    b_sum = this->sum(b_sum);
    CAPSROUTE_EACH_TILE(p) {
      record(p, r, kMax, row_max[p]);
      record(p, r, kSum, b_sum[p]);
      record(p, r, kCount, {{count[p], count[p]}});
    }
    return {row_max, b_sum};
  }

  // rho = tanh(pearson(u, q)) and b += rho (u . z), with the softmax's running max and sum.
  CAPSROUTE_DEVICE void score_slab(int p, int r, const Slab& U, Index first, const PerRow& query_sum, PerRow& b_max,
                                   PerRow& b_sum) const {
    const Tape& tape = problem.tape;
    const auto& tile = tiles[p];
    Patch scores[2] = {}, &pearson = scores[0], &agreement = scores[1], b{};
    if (r == 0) {
      Patch alone[1] = {};
      this->add_scores(p, alone, U, first);
      pearson = alone[0];
    } else {
      this->add_scores(p, scores, U, first);
      b = tile.load_scores(tape.logits, slot(r - 1), first);
    }
    PerRow new_max = b_max;
    CAPSROUTE_EACH_COLUMN(e) {
      const auto [mean, norm] = tile.statistics(U, first, e);
      CAPSROUTE_EACH_ROW(h) {
        pearson[h][e] = (pearson[h][e] - mean * query_sum[h]) * norm;
        b[h][e] += tanh_of_correlation(pearson[h][e]) * agreement[h][e];
        if (has_column(U, e)) new_max[h] = fmaxf(new_max[h], b[h][e]);
      }
    }
    CAPSROUTE_EACH_ROW(h) b_sum[h] *= fast_exp(b_max[h] - new_max[h]);
    CAPSROUTE_EACH(h, e) b_sum[h] += has_column(U, e) ? fast_exp(b[h][e] - new_max[h]) : 0;
    b_max = new_max;
    tile.store_scores(tape.pearson, slot(r), first, pearson);
    tile.store_scores(tape.agreement, slot(r), first, agreement);
    tile.store_scores(tape.logits, slot(r), first, b);
  }

  // s = sum_i (alpha c_i + beta rho_i) u_i. Each lane reads back the scores that it stored.
  CAPSROUTE_DEVICE Patches aggregate(int r, const Softmax& softmax) const {
    PerTile<float, plan> alpha, beta;
    CAPSROUTE_EACH_TILE(p) {
      alpha[p] = fast_power(fmaxf(count[p], 1), -problem.options.alpha_power);
      beta[p] = fast_power(fmaxf(count[p], 1), -problem.options.beta_power);
    }
    PerTile<Patch[1], plan> sums{};
    for (Index run = 0; run < problem.sizes.N; run += D) {
      Patches w{};
      if (const Index first = run + warp() * kColumns; first < problem.sizes.N) {
        CAPSROUTE_EACH_TILE(p) {
          const Slab U = this->my_capsules(p, first);
          const Patch pearson = tiles[p].load_scores(problem.tape.pearson, slot(r), first);
          const Patch b = tiles[p].load_scores(problem.tape.logits, slot(r), first);
          CAPSROUTE_EACH(h, e) {
            const float c = tiles[p].coupling(b[h][e], softmax.b_max[p][h], softmax.b_sum[p][h], has_column(U, e));
            w[p][h][e] = alpha[p] * c + beta[p] * tanh_of_correlation(pearson[h][e]);
          }
        }
      }
      this->publish(w);
      CAPSROUTE_EACH_TILE(p) this->add_weighted_capsules(p, sums[p], run);
    }
    Patches s;
    CAPSROUTE_EACH_TILE(p) s[p] = sums[p][0];
    return s;
  }
};

template <class Real, int D, Plan plan>
CAPSROUTE_KERNEL(D, kRegistersOf<plan>)
void route(Problem problem, Bits* out, int slabs) {
  Forward<Real, D, plan>(problem, slabs).run(out);
}

}  // namespace capsroute::gpu
