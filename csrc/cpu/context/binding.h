// Context-guided routing, from its arguments to a kernel.
#pragma once

#include <algorithm>

#include "../arguments.h"

namespace capsroute::binding {

inline Index padded(Index width) { return (width + kPadding - 1) / kPadding * kPadding; }

// If so, the capsules' projections cost less than those of each iteration's s, and fit in their place on the tape.
inline bool has_few_capsules(Index T, Index N, Index J, Index Dm, Index Du, Index iterations) {
  constexpr Index kTileTokens = 48;  // A sample's projections serve at most so many, and are then made again.
  const Index rows = std::min(T, kTileTokens) * iterations, width = padded(Dm) + (iterations > 1 ? padded(Du) : 0);
  // A single iteration has one s for all outputs, but each output would sum its own projections.
  if (iterations == 1 && J * N * (Du + rows) >= rows * (N + J * Du)) return false;
  return N > 0 && N < rows && N * width <= rows * padded(Du);
}

// The fields of Python's `Call`. Forward then has its result and any tape; backward has d_out, the tape and seven
// gradients.
template <bool is_backward> void context(const InstructionSet& set, Arguments& given) {
  // The kernels follow the capsules' strides, so a slice or an expanded sample is not copied.
  const Tensor m = given.dense(), U = given.dense(2), W_m = given.dense(), query_bias = given.dense();
  const Tensor W_v = given.dense(), gate_bias = given.dense(), W = given.dense();
  const Tensor mask = given.dense(), statistics = given.dense(), keep = given.dense();
  require(W_v.itemsize == W_m.itemsize && W.itemsize == W_m.itemsize && gate_bias.itemsize == query_bias.itemsize,
          "the matrices must have one dtype, and so must the biases");
  Problem problem{};
  auto& [x, options, in, tape, threads] = problem;
  x.iterations = Index(given.number());
  options.softmax_over_outputs = given.number();
  for (float* option : {&options.alpha_power, &options.beta_power, &in.gamma, &options.keep_scale, &options.eps})
    *option = float(given.number());

  in.context = m.data();
  in.capsules = U.data();
  in.sample_stride = U.strides[0];
  in.capsule_stride = U.strides[1];
  in.query_weight = W_m.data();
  in.query_bias = query_bias.data();
  in.gate_weight = W_v.data();
  in.gate_bias = gate_bias.data();
  in.gram_weight = W.data();
  in.mask = mask.data<std::uint8_t>();
  in.statistics = statistics.data();
  in.statistics_stride = statistics.sizes[2];
  in.keep = keep.data<std::uint8_t>();

  const Tensor out = is_backward ? given.dense() : given.result();
  require(out.itemsize == m.itemsize, "d_out must have the dtype of the context");
  const bool has_tape = given.left() > 0;
  for (float** part : {&tape.probes, &tape.scores, &tape.pooled, &tape.votes, &tape.gates, &tape.query_norms})
    if (has_tape) *part = (is_backward ? given.dense() : given.result()).data();

  x.B = m.sizes[0];
  x.T = m.sizes[1];
  x.N = U.sizes[1];
  x.J = W.sizes[0];
  x.Dm = padded(x.context_features = m.last());
  x.Du = padded(x.features = U.last());
  x.Dv = padded(x.vote_features = W_v.axes == 3 ? 0 : W_v.last());
  // Waking another thread takes as long as so many multiply-adds. Reading a weight counts as four rows.
  const Index rows = x.B * x.T * x.J * x.iterations;
  threads = ((rows + 4) * x.Dm + (rows + 4 * x.B) * x.N) * x.Du < 300'000 ? 1 : given.threads;
  x.has_bfloat16_context = m.is_bfloat16();
  x.has_bfloat16_capsules = U.is_bfloat16();
  x.has_bfloat16_weights = W_m.is_bfloat16();
  x.has_bfloat16_biases = query_bias.is_bfloat16();
  x.has_projections = statistics.sizes[2] > 2 && !has_tape;
  x.has_few_capsules = x.has_projections || has_few_capsules(x.T, x.N, x.J, x.Dm, x.Du, x.iterations);
  // Pairing the capsules' terms for products in bfloat16 costs about what eight rows save.
  const bool has_many_rows = x.T * (x.iterations > 1 ? x.J : 1) * (x.N + x.Dm) >= 8 * x.N;
  const bool pairs_terms = set.for_bfloat16 && (U.is_bfloat16() || m.is_bfloat16()) && has_many_rows;
  const Kernels& kernels = pairs_terms ? *set.for_bfloat16 : *set.kernels;
  if (!is_backward)
    return given.run(kernels.forward_workspace(x, threads),
                     [&](char* workspace) { kernels.forward(problem, out.data(), workspace); });

  Gradients d{};
  for (float** part : {&d.context, &d.capsules, &d.query_weight, &d.query_bias, &d.gate_weight, &d.gate_bias,
                       x.is_folded() ? &d.gram_weight : &d.vote_weight})
    *part = given.result().data();
  x.wants_capsule_gradient = d.capsules;
  given.run(kernels.backward_workspace(x, threads),
            [&](char* workspace) { kernels.backward(problem, out.data(), d, workspace); });
}

// Capsules [B, N, Du] in float32, and eps; then their statistics.
inline void statistics(const InstructionSet& set, Arguments& given) {
  const Tensor U = given.dense();
  const float eps = float(given.number());
  float* const out = given.result().data();
  given.run(
      0, [&](char*) { set.kernels->statistics(U.data(), U.sizes[0] * U.sizes[1], U.last(), eps, out, given.threads); });
}

}  // namespace capsroute::binding
