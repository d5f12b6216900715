// One call of context-guided routing, as plain sizes and pointers. The caller has checked them.
#pragma once

#include <cstdint>

namespace capsroute {

using Index = std::int64_t;

// Dm and Du are multiples of this, and so is the length of a row of scores.
constexpr Index kPadding = 16;

struct Sizes {
  Index B, T, N, J;
  Index Dm, Du;     // the widths, padded with zeros
  Index features;   // Du before padding: the correlation runs over these
  Index iterations;
};

struct Options {
  bool softmax_over_outputs;
  float alpha_power, beta_power;  // alpha = n^-alpha_power, beta = n^-beta_power
  float keep_scale;               // what dropout multiplies the survivors by
  float eps;
};

// Dense and row-major, except for the capsules' first two axes.
struct Inputs {
  const float* context;   // [B, T, Dm]
  const float* capsules;  // [B, N, Du]
  Index picture_stride, capsule_stride;
  const float* query_weight;    // [Du, Dm]     W_m
  const float* query_bias;      // [Du]
  const float* gate_weight;     // [J, Dm, Du]  W_v W_j
  const float* gate_bias;       // [Dm]
  const float* gram_weight;     // [J, Du, Du]  gamma W_j^T W_j
  const std::uint8_t* mask;     // [B, N], or null
  const float* statistics;      // [B, N, 2] each capsule's mean and inverse norm, or null
  const std::uint8_t* keep;     // [iterations, B, T, J, Dm] dropout's survivors, or null
};

// What forward keeps for backward, for each of the B T J rows. All null if nothing is kept.
// With I iterations there are 2 I - 1 probes: q_0, z_1, q_1, z_2, q_2 and so on.
struct Tape {
  float* probes;       // [2 I - 1, Du]  the unit query q, and z = gamma W_j^T W_j s
  float* scores;       // [2 I - 1, N padded]  pearson(u, q), and the agreement u . z
  float* pooled;       // [I, Du]  s = w U
  float* gates;        // [I, Dm]
  float* query_norms;  // [I]  the inverse norm of the centred query
};

// Dense, each in the shape of its input.
struct Gradients {
  float* context;
  float* capsules;  // null if not wanted
  float* query_weight;
  float* query_bias;
  float* gate_weight;
  float* gate_bias;
  float* gram_weight;
};

struct Problem {
  Sizes sizes;
  Options options;
  Inputs in;
  Tape tape;
  int threads;
};

}  // namespace capsroute
