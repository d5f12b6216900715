// Context-guided routing, forward: one block carries a tile through all iterations.
#pragma once

#include "tile.h"

namespace capsroute::gpu {

// Each capsule's mean and inverse norm. Four lanes share a capsule, and a warp takes eight.
constexpr int kMeasuringThreads = 128, kMeasuredCapsules = kMeasuringThreads / 4;

template <class Real, int D> CAPSROUTE_KERNEL(kMeasuringThreads) void measure_capsules(Problem problem) {
  const auto& in = problem.in;
  const Index N = problem.sizes.N, place = block_index() * kMeasuredCapsules + thread_index() / 4;
  const bool exists = place < problem.sizes.B * N, is_present = exists && (!in.mask || in.mask[place]);
  const int features = int(problem.sizes.features);
  const auto sum_of = [&](auto term) {
    float total = 0;
    if (is_present) {
      const Bits* u = in.capsules + place / N * in.picture_stride + place % N * in.capsule_stride;
      CAPSROUTE_UNROLL(4) for (int d = my_column(); d < D; d += kColumns) {
        const Eight x = load_eight<Real>(u + d);
        CAPSROUTE_EACH_COLUMN(e) total += d + e < features ? term(x[e]) : 0;
      }
    }
    return sum_over_quad(total);
  };
  // Sums of equal 16-bit numbers are exact in float32, so a constant capsule centres to 0.
  const float mean = sum_of([](float x) { return x; }) / features;
  const float squares = sum_of([=](float x) { return (x - mean) * (x - mean); });
  if (exists && my_column() == 0) {
    problem.tape.statistics[2 * place] = mean;
    problem.tape.statistics[2 * place + 1] = inverse_norm(squares, problem.options.eps);
  }
}

template <class Real, int D> class Forward : Tile<Real, D> {
  using Tile<Real, D>::problem, Tile<Real, D>::picture;

 public:
  using Tile<Real, D>::Tile;

  CAPSROUTE_DEVICE void run(Bits* out) {
    const auto& in = problem.in;
    const Tape& tape = problem.tape;
    Patch m{};
    CAPSROUTE_EACH_ROW(h)
      if (this->is_live(h)) m[h] = load_eight<Real>(in.context + (this->first_token + my_row(h)) * D + this->feature(0));

    CAPSROUTE_UNROLL(1) for (int r = 0; r < problem.sizes.iterations; r++) {
      this->store_vectors(tape.m, r, m);
      const PerRow query_sum = publish_query(r, m);
      const Softmax softmax = correlate(r, query_sum);
      const Patch s = aggregate(r, softmax);
      this->store_vectors(tape.pooled, r, s);

      // m = dropout(m * (W_v W_j s + gate_bias)), and the next iteration's z = gamma W_j^T W_j s.
      this->publish(s);
      Patch gate = this->times_transposed(in.gate_weight + this->j * D * D);
      const Eight bias = load_eight<Real>(in.gate_bias + this->feature(0));
      CAPSROUTE_EACH(h, e) m[h][e] *= gate[h][e] += bias[e];
      this->drop_out(r, m);
      this->store_vectors(tape.gate, r, gate);
      if (r + 1 < problem.sizes.iterations) {
        const Patch z = this->times_transposed(in.gram_weight + this->j * D * D);
        this->put(1, z);
        this->store_vectors(tape.z, r, z);
      }
    }
    this->store_vectors(out, 0, m);
  }

 private:
  struct Softmax { PerRow top, total; };
  float count = 0;  // of the capsules that are present

  // Without a tape, the scores of all iterations share one slot.
  CAPSROUTE_DEVICE int slot(int r) const { return problem.tape.m ? r : 0; }

  CAPSROUTE_DEVICE void record(int r, RowScalar which, const PerRow& x) const {
    CAPSROUTE_EACH_ROW(h)
      if (problem.tape.row_scalars && this->is_live(h) && this->feature(0) == 0)
        problem.tape.row_scalars[this->row(r, h) * kRowScalars + which] = x[h];
  }

  // q = W_m m + query_bias, centred and of unit length. Returns its sum as rounded, which would be
  // 0 but for the rounding, and which capsules of a large mean would magnify.
  CAPSROUTE_DEVICE PerRow publish_query(int r, const Patch& m) {
    this->publish(m);
    Patch q = this->times_transposed(problem.in.query_weight);
    const Eight bias = load_eight<Real>(problem.in.query_bias + this->feature(0));
    CAPSROUTE_EACH(h, e) q[h][e] += bias[e];
    this->centre(q);
    PerRow norm = this->dot(q, q), rounded_sum{};
    CAPSROUTE_EACH_ROW(h) norm[h] = inverse_norm(norm[h], problem.options.eps);
    CAPSROUTE_EACH(h, e) {
      q[h][e] *= norm[h];
      rounded_sum[h] += Real::unpack(Bits(Real::pack(q[h][e], 0)));
    }
    record(r, kQueryNorm, norm);
    this->store_vectors(problem.tape.query, r, q);
    this->put(0, q);
    return this->sum(rounded_sum);
  }

  // rho = tanh(pearson(u, q)) and b += rho (u . z), with the softmax's running top and sum.
  CAPSROUTE_DEVICE Softmax correlate(int r, const PerRow& query_sum) {
    const Tape& tape = problem.tape;
    PerRow top{{kLowest, kLowest}}, total{};
    float n = 0;
    for (Index first = warp() * kColumns; first < problem.sizes.N; first += D) {
      const Slab U = capsules_from(problem, picture, first);
      Patch scores[2] = {}, &pearson = scores[0], &agreement = scores[1], b{};
      if (r == 0) {
        Patch alone[1] = {};
        add_dot_products<Real, D>(alone, this->shared.operand, U);
        pearson = alone[0];
      } else {
        add_dot_products<Real, D>(scores, this->shared.operand, U);
        b = this->load_scores(tape.logits, slot(r - 1), first);
      }
      PerRow new_top = top;
      CAPSROUTE_EACH_COLUMN(e) {
        const auto [mean, norm] = this->statistics(U, first, e);
        CAPSROUTE_EACH_ROW(h) {
          pearson[h][e] = (pearson[h][e] - mean * query_sum[h]) * norm;
          b[h][e] += tanh_of_correlation(pearson[h][e]) * agreement[h][e];
          if (has_column(U, e)) new_top[h] = fmaxf(new_top[h], b[h][e]);
        }
      }
      CAPSROUTE_EACH_ROW(h) total[h] *= fast_exp(top[h] - new_top[h]);
      CAPSROUTE_EACH(h, e) total[h] += has_column(U, e) ? fast_exp(b[h][e] - new_top[h]) : 0;
      top = new_top;
      n += count_bits(U.present >> my_column() & 0xff);
      this->store_scores(tape.pearson, slot(r), first, pearson);
      this->store_scores(tape.agreement, slot(r), first, agreement);
      this->store_scores(tape.logits, slot(r), first, b);
    }
    const PerRow row_top = this->max(top);
    if (r == 0) count = this->sum({{n, n}})[0];
    CAPSROUTE_EACH_ROW(h) total[h] *= fast_exp(top[h] - row_top[h]);
    total = this->sum(total);
    record(r, kTop, row_top), record(r, kTotal, total), record(r, kCount, {{count, count}});
    return {row_top, total};
  }

  // s = sum_i (alpha c_i + beta rho_i) u_i. Each lane reads back the scores that it stored.
  CAPSROUTE_DEVICE Patch aggregate(int r, const Softmax& softmax) const {
    const float alpha = fast_power(fmaxf(count, 1), -problem.options.alpha_power);
    const float beta = fast_power(fmaxf(count, 1), -problem.options.beta_power);
    Patch s[1] = {};
    for (Index run = 0; run < problem.sizes.N; run += D) {
      Patch w{};
      if (const Index first = run + warp() * kColumns; first < problem.sizes.N) {
        const Slab U = capsules_from(problem, picture, first);
        const Patch pearson = this->load_scores(problem.tape.pearson, slot(r), first);
        const Patch b = this->load_scores(problem.tape.logits, slot(r), first);
        CAPSROUTE_EACH(h, e) {
          const float c = this->coupling(b[h][e], softmax.top[h], softmax.total[h], has_column(U, e));
          w[h][e] = alpha * c + beta * tanh_of_correlation(pearson[h][e]);
        }
      }
      this->publish(w);
      this->add_weighted_capsules(s, run);
    }
    return s[0];
  }
};

template <class Real, int D> CAPSROUTE_KERNEL(D) void route(Problem problem, Bits* out) {
  CAPSROUTE_SHARED(Shared<D>, shared);
  Forward<Real, D>(problem, shared).run(out);
}

}  // namespace capsroute::gpu
