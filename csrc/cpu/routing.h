// The steps of routing that forward and backward share.
#pragma once

#include "softmax.h"
#include "tiling.h"

namespace capsroute::CAPSROUTE_ISA {

struct Moments { float mean, inverse_norm; };

// A vector's mean, and 1 / sqrt(|x - mean|^2 + eps), which is 0 for a constant vector.
inline Moments moments(const float* x, Index features, float eps) {
  // Measured from the first element, a constant vector is exactly 0, however large it is.
  const float origin = x[0];
  const Index whole = features / (2 * kLanes) * (2 * kLanes);
  const auto sum_of = [&](auto term) {
    Vec even{}, odd{};
    for (Index i = 0; i < whole; i += 2 * kLanes) {
      even += term(load(x + i) - origin);
      odd += term(load(x + i + kLanes) - origin);
    }
    float total = sum_lanes(even + odd);
    for (Index i = whole; i < features; i++) total += term(x[i] - origin);
    return total;
  };
  const float offset = sum_of([](auto y) { return y; }) / features;
  const float squares = sum_of([=](auto y) { return (y - offset) * (y - offset); });
  return {origin + offset, squares <= eps ? 0.f : 1 / __builtin_sqrtf(squares + eps)};
}

// The capsules of one picture that are present. Masked ones are never read.
struct Picture {
  Index n, padded_n;
  float alpha, beta;
  const float** capsules;
  float *means, *inverse_norms;

  Listed<const float> U() const { return {capsules}; }

  void read(const Problem& problem, Index b) {
    const Inputs& in = problem.in;
    const Index N = problem.sizes.N;
    n = 0;
    for (Index i = 0; i < N; i++) {
      if (in.mask && !in.mask[b * N + i]) continue;
      const float* u = in.capsules + b * in.picture_stride + i * in.capsule_stride;
      const Moments of_u =
          in.statistics ? Moments{in.statistics[2 * (b * N + i)], in.statistics[2 * (b * N + i) + 1]}
                        : moments(u, problem.sizes.features, problem.options.eps);
      capsules[n] = u, means[n] = of_u.mean, inverse_norms[n] = of_u.inverse_norm;
      n++;
    }
    padded_n = round_up(n, kLanes);
    fill(means + n, padded_n - n, 0);
    fill(inverse_norms + n, padded_n - n, 0);
    alpha = __builtin_powf(float(max<Index>(n, 1)), -problem.options.alpha_power);
    beta = __builtin_powf(float(max<Index>(n, 1)), -problem.options.beta_power);
  }
};

// Room for the pictures of one tile.
class Pictures {
 public:
  Pictures() = default;
  Pictures(Index count, Index N, Arena& arena)
      : N(round_up(N, kPadding)), pictures(arena.take<Picture>(count)),
        capsules(arena.take<const float*>(count * this->N)), means(arena.rows(count, this->N)),
        inverse_norms(arena.rows(count, this->N)) {}

  const Picture& operator[](Index p) const { return pictures[p]; }

  // Puts picture b of the batch in place p.
  const Picture& read(Index p, const Problem& problem, Index b) const {
    pictures[p] = {0, 0, 0, 0, capsules + p * N, means(p), inverse_norms(p)};
    pictures[p].read(problem, b);
    return pictures[p];
  }

 private:
  Index N;
  Picture* pictures;
  const float** capsules;
  Rows means, inverse_norms;
};

// Iteration r's part of the tape, from some row on.
struct Record {
  Rows query, z;            // the probes; the first iteration has no z
  Rows pearson, agreement;  // their scores against the capsules
  Rows pooled, gate, query_norm;

  Record from(Index row) const {
    return {query.every(row),  z.every(row),    pearson.every(row),   agreement.every(row),
            pooled.every(row), gate.every(row), query_norm.every(row)};
  }
};

inline Record record(const Tape& tape, const Sizes& sizes, Index r) {
  const Index I = sizes.iterations, probes = 2 * I - 1, N = round_up(sizes.N, kPadding);
  const Rows probe{tape.probes, sizes.Du}, score{tape.scores, N};
  const Index query = 2 * r, z = max<Index>(query - 1, 0);
  return {probe.every(query, probes),
          probe.every(z, probes),
          score.every(query, probes),
          score.every(z, probes),
          Rows{tape.pooled, sizes.Du}.every(r, I),
          Rows{tape.gates, sizes.Dm}.every(r, I),
          Rows{tape.query_norms, 1}.every(r, I)};
}

// The rows of two matrices in turn, or of the first alone, so that one pass over U serves both.
struct Interleaved {
  Rows first, second;
  bool both;
  Index count(Index rows) const { return rows << both; }
  float* operator()(Index i) const { return (both && i % 2 ? second : first)(i >> both); }
};

inline ConstRows matrix(const float* stack, Index j, Index rows, Index width) {
  return {stack + j * rows * width, width};
}

// Brings the logits b of one token's J rows up to iteration r, and takes c = softmax(b).
inline void couple(const Problem& problem, const Picture& picture, Index r, const Record& token,
                   Rows logits, Rows coupling) {
  const Index J = problem.sizes.J, n = picture.n, padded_n = picture.padded_n;
  const bool over_outputs = problem.options.softmax_over_outputs;
  for (Index j = 0; j < J; j++) {
    float* b = logits(j);
    if (r == 0) {
      fill(b, padded_n, 0);
      if (!over_outputs) fill(b + n, padded_n - n, -kInfinity);
      fill(coupling(j), n, 1.f / float(over_outputs ? J : max<Index>(n, 1)));
      fill(coupling(j) + n, padded_n - n, 0);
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
  const Sizes& sizes = problem.sizes;
  const std::uint8_t* keep = problem.in.keep + (r * sizes.B * sizes.T * sizes.J + row) * sizes.Dm;
  const float scale = problem.options.keep_scale;
  for (Index d = 0; d < sizes.Dm; d++) x[d] *= keep[d] * scale;
}

}  // namespace capsroute::CAPSROUTE_ISA
