// Routing by agreement, from its arguments to a kernel.
#pragma once

#include "../arguments.h"

namespace capsroute::binding {

// The fields of Python's `Call`. Forward then has its result and any tape; backward has d_out, the tape and five gradients.
template <AgreementKernel Kernels::*which, bool is_backward> void agreement(const InstructionSet& set, Arguments& given) {
  const AgreementKernel& kernel = set.kernels->*which;
  Agreement x{};
  Tensor inputs = given.tensor();
  // The kernel for pairs converts bfloat16 all at once.
  const bool is_staged = which == &Kernels::paired_weights && inputs.is_bfloat16();
  if (!kernel.takes_any_strides && !inputs.is_dense(is_staged ? 0 : inputs.axes - 1)) inputs = given.dense_copy();
  const Tensor logits = given.dense(), input_weights = given.dense(), weight = given.dense(), bias = given.dense();
  require(!bias.is_bfloat16() && !input_weights.is_bfloat16(), "bias and input_weights must be float32");
  x.mask = given.dense().data<std::uint8_t>();
  x.output_mask = given.dense().data<std::uint8_t>();
  x.iterations = Index(given.number());
  x.softmax_over_outputs = given.number();
  x.detach = given.number();
  x.squash_output = given.number();
  x.squash_constant = float(given.number());
  x.accumulate = given.number();
  x.cosine = given.number();
  x.channels_last = given.number();

  const int place = inputs.axes < 5 ? -1 : x.channels_last ? 2 : 4, output = place == 2 ? 3 : 2;
  const int feature = place == 4 ? 3 : inputs.axes - 1;
  x.places = place < 0 ? 1 : inputs.sizes[place];
  x.place_stride = place < 0 ? 0 : inputs.strides[place];
  x.B = inputs.sizes[0] * x.places;
  x.I = inputs.sizes[1];
  x.J = logits.axes ? logits.last() : weight.axes ? weight.last(2) : inputs.axes > 3 ? inputs.sizes[output] : 1;
  x.K = inputs.sizes[feature];
  x.D = weight.axes ? weight.last(1) : x.K;
  x.inputs = inputs.data();
  x.has_bfloat16_inputs = inputs.is_bfloat16();
  x.sample_stride = is_staged ? x.I * x.K : inputs.strides[0];
  x.input_stride = is_staged ? x.K : inputs.strides[1];
  x.shares_votes = inputs.axes == 3 && !weight.axes;
  x.output_stride = inputs.axes > 3 ? inputs.strides[output] : 0;
  x.feature_stride = inputs.strides[feature];
  x.weight = weight.data();
  x.weight_stride = weight.axes == 4 || weight.sizes[0] > 1 ? x.D * x.K : 0;
  x.has_bfloat16_weight = weight.is_bfloat16();
  x.logits = logits.data();
  x.logit_stride = logits.axes == 3 ? x.I * x.J : 0;
  x.has_bfloat16_logits = logits.is_bfloat16();
  x.input_weights = input_weights.data();
  x.bias = bias.data();
  x.threads = given.threads;

  const Tensor out = is_backward ? given.dense() : given.result();
  require(out.itemsize == inputs.itemsize, "d_out must have the dtype of the inputs");
  if (is_backward) x.d_out = out.data();
  else x.out = out.data();
  const size_t kept = given.left() - (is_backward ? 5 : 0);
  float** tape[] = {&x.sums, kept == 2 ? &x.normalizers : &x.pooled, &x.probes};
  for (size_t n = 0; n < kept && n < 3; n++) *tape[n] = (is_backward ? given.dense() : given.result()).data();
  if (is_backward)
    for (float** d : {&x.d_inputs, &x.d_logits, &x.d_input_weights, &x.d_weight, &x.d_bias}) *d = given.result().data();
  given.run(kernel.workspace(x), [&](char* workspace) {
    x.workspace = workspace;
    kernel.run(x);
  });
}

// x [B, I, ...] and whether its samples are last in memory; then the sum over I, in float32 and in that order.
inline void sum_inputs(const InstructionSet& set, Arguments& given) {
  Tensor x = given.tensor();
  const bool is_turned = given.number();
  if (!is_turned && !x.is_dense(2)) x = given.dense_copy();
  float* const sums = given.result().data();
  const Index B = x.sizes[0];
  const Array rows{x.numbers, x.is_bfloat16(), {is_turned ? 1 : B, x.sizes[1], x.numel(2) * (is_turned ? B : 1)}, {x.strides[0], x.strides[1], 1}};
  given.run(0, [&](char*) { set.kernels->sum_inputs(rows, sums, given.threads); });
}

// s [B, J, D] as `sum_inputs` or `linear` leaves it, any d_v, and k; then v, which is dense, or d_s, which is like s.
inline void squash(const InstructionSet& set, Arguments& given) {
  const Tensor s = given.tensor(), d_v = s.is_dense() ? given.dense() : given.tensor();
  require(s.axes == 3 && s.last() <= kWidestRow, "s must have three axes, and rows that fit");
  const float k = float(given.number());
  const Tensor out = given.result();
  given.run(0, [&](char*) { set.kernels->squash(s.array(), d_v.array(), out.array(), k, given.threads); });
}

// x [..., K], weights [J, D, K] or [I, J, D, K], and the votes y [..., J, D]. Without its axis for I, y is their sum.
// In backward y is their gradient, and d_x and d_W follow.
template <bool is_backward> void linear(const InstructionSet& set, Arguments& given) {
  const Tensor x = given.dense(), W = given.dense(), votes = is_backward ? given.dense() : given.result();
  const Index I = W.axes == 4 ? W.sizes[0] : 1, M = W.last(2) * W.last(1), K = W.last(), B = x.numel() / (I * K);
  const bool sums = votes.axes == x.axes;
  const auto of_inputs = [&](void* numbers) { return Array{numbers, x.is_bfloat16(), {B, I, K}, {I * K, K, 1}}; };
  const auto of_weights = [&](void* numbers) { return Array{numbers, W.is_bfloat16(), {M, I, K}, {K, M * K, 1}}; };
  const Array y{votes.numbers, false, {B, I, M}, {sums ? M : I * M, sums ? 0 : M, 1}};
  const Tensor d_x = is_backward ? given.result() : Tensor{}, d_W = is_backward ? given.result() : Tensor{};
  const Kernels& kernels = *set.kernels;
  given.run(0, [&](char*) {
    if (!is_backward) kernels.linear(of_inputs(x.numbers), of_weights(W.numbers), y, given.threads);
    if (d_x.axes) kernels.linear_gradient(y, of_weights(W.numbers), of_inputs(d_x.numbers), false, given.threads);
    if (d_W.axes) kernels.linear_gradient(y, of_inputs(x.numbers), of_weights(d_W.numbers), true, given.threads);
  });
}

}  // namespace capsroute::binding
