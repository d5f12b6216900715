// One call of context-guided routing, as plain sizes and pointers. The caller has checked them.
#pragma once

#include <cstdint>

// Ends a struct that Python fills by its members' names, through `from_dict` in structs.h.
#define CAPSROUTE_MEMBERS(...) \
  template <class Visit> void members(Visit visit) { visit(#__VA_ARGS__, __VA_ARGS__); }

namespace capsroute {

using Index = std::int64_t;

struct Sizes {
  Index B, T, N, J;
  Index Dm, Du;    // the widths, padded with zeros
  Index features;  // Du before padding: the correlation runs over these
  Index iterations;
  CAPSROUTE_MEMBERS(B, T, N, J, Dm, Du, features, iterations)
};

struct Options {
  bool softmax_over_outputs;
  float alpha_power, beta_power;  // alpha = n^-alpha_power, beta = n^-beta_power
  float keep_scale;               // what dropout multiplies the survivors by
  float eps;
  CAPSROUTE_MEMBERS(softmax_over_outputs, alpha_power, beta_power, keep_scale, eps)
};

// Dense and row-major, except for the capsules' first two axes.
template <class Real> struct InputsOf {
  const Real* context;   // [B, T, Dm]
  const Real* capsules;  // [B, N, Du]
  Index sample_stride, capsule_stride;
  const Real* query_weight;  // [Du, Dm]     W_m
  const Real* query_bias;    // [Du]
  const Real* gate_weight;   // [J, Dm, Du]  W_v W_j
  const Real* gate_bias;     // [Dm]
  const Real* gram_weight;   // [J, Du, Du]  gamma W_j^T W_j
  const std::uint8_t* mask;  // [B, N], or null
  const float* statistics;   // [B, N, 2] each capsule's mean and inverse norm, or null
  const std::uint8_t* keep;  // [iterations, B, T, J, Dm] dropout's survivors, or null
  CAPSROUTE_MEMBERS(context, capsules, sample_stride, capsule_stride, query_weight, query_bias, gate_weight, gate_bias,
                    gram_weight, mask, statistics, keep)
};

}  // namespace capsroute
