// Routing by agreement, from its arguments to a kernel.
#pragma once

#include "../arguments.h"

namespace capsroute::binding {

// The fields of Python's `Call` after its inputs, and then the result or d_out.
inline Agreement read_agreement(Arguments& given, const Tensor& inputs, bool is_backward) {
  Agreement x{};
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
  x.is_float16 = inputs.is_float16();
  x.sample_stride = inputs.is_dense() ? inputs.numel(1) : inputs.strides[0];
  x.input_stride = inputs.is_dense() ? inputs.numel(2) : inputs.strides[1];
  x.shares_votes = inputs.axes == 3 && !weight.axes;
  x.output_stride = inputs.axes > 3 ? inputs.strides[output] : 0;
  x.feature_stride = inputs.strides[feature];
  x.has_pairs = weight.axes == 4;
  x.weight = weight.data();
  x.weight_stride = weight.axes == 4 || weight.sizes[0] > 1 ? x.D * x.K : 0;
  x.has_bfloat16_weight = weight.is_bfloat16();
  x.logits = logits.data();
  x.logit_stride = logits.axes == 3 ? x.I * x.J : 0;
  x.has_bfloat16_logits = logits.is_bfloat16();
  x.input_weights = input_weights.data();
  x.bias = bias.data();
  // Waking another thread takes as long as so many multiply-adds.
  const Index each = x.I * (x.K + 16) + (x.weight ? (x.has_pairs ? x.I : 1) * x.D * x.K : 0) + 200;
  x.threads = x.B * x.iterations * x.J * each < 30'000 ? 1 : given.threads;

  const Tensor out = is_backward ? given.dense() : given.result();
  x.has_bfloat16_result = out.is_bfloat16();
  if (is_backward) x.d_out = out.data();
  else x.out = out.data();
  return x;
}

// Any tape, and in backward the five gradients. If it `has_votes`, the tape ends in them, or in an empty tensor.
inline float* read_tape(Arguments& given, Agreement& x, bool has_votes) {
  const auto next = [&] { return x.d_out ? given.dense() : given.result(); };
  const size_t kept = given.left() - (x.d_out ? 5 : 0);
  float** tape[] = {&x.sums, &x.pooled, &x.probes};
  for (size_t n = 0; n + has_votes < kept && n < 3; n++) *tape[n] = next().data();
  const Tensor votes = has_votes && kept ? next() : Tensor{};
  if (x.d_out)
    for (float** d : {&x.d_inputs, &x.d_logits, &x.d_input_weights, &x.d_weight, &x.d_bias}) *d = given.result().data();
  return votes.numel() ? votes.data() : nullptr;
}

inline const Kernels* products_for(const InstructionSet& set, const Agreement& x) {
  const bool pairs_terms = set.for_bfloat16 && x.has_bfloat16_inputs && x.has_bfloat16_weight;
  return pairs_terms ? set.for_bfloat16 : set.kernels;
}

template <AgreementKernel Kernels::* which, bool is_backward>
void agreement(const InstructionSet& set, Arguments& given) {
  const AgreementKernel& kernel = set.kernels->*which;
  Tensor inputs = given.tensor();
  // The first axis that must be dense. The kernel for pairs converts bfloat16 all at once.
  int axis = which == &Kernels::paired_weights && inputs.is_bfloat16() ? 0 : inputs.axes - 1;
  if (which == &Kernels::one_iteration) axis = inputs.axes == 3 ? 0 : is_backward ? 4 : 2;
  if (which == &Kernels::across_samples || which == &Kernels::samples_last) axis = inputs.axes;
  if (!inputs.is_dense(axis)) inputs = given.dense_copy();
  Agreement x = read_agreement(given, inputs, is_backward);
  const bool is_one_sum = which == &Kernels::one_iteration || which == &Kernels::samples_last;
  require(!x.is_float16 || (is_one_sum && !x.weight), "this kernel does not read float16");
  read_tape(given, x, false);
  x.products = products_for(set, x);
  if (which == &Kernels::paired_weights) std::swap(x.pooled, x.normalizers);
  given.run(kernel.workspace(x), [&](char* workspace) {
    x.workspace = workspace;
    kernel.run(x);
  });
}

// The layer's products with its weights, between capsules [B, I, K] and votes [B, I, M].
class Linear {
 public:
  Linear(const InstructionSet& set, const Agreement& x, Index M)
      : x(x), M(M), B(x.has_pairs ? x.B : x.B * x.I), I(x.has_pairs ? x.I : 1), kernels(*products_for(set, x)) {}

  void forward(float* y) const { kernels.linear(inputs(x.inputs), weights(x.weight), votes(y), x.threads); }

  void backward(float* d_y) const {
    kernels.linear_gradient(votes(d_y), weights(x.weight), inputs(x.d_inputs), false, x.threads);
    kernels.linear_gradient(votes(d_y), inputs(x.inputs), weights(x.d_weight), true, x.threads);
  }

 private:
  Array inputs(const float* u) const {
    return {const_cast<float*>(u), x.has_bfloat16_inputs, {B, I, x.K}, {I * x.K, x.K, 1}};
  }
  Array weights(const float* W) const {
    return {const_cast<float*>(W), x.has_bfloat16_weight, {M, I, x.K}, {x.K, M * x.K, 1}};
  }
  Array votes(float* y) const { return {y, false, {B, I, M}, {I * M, M, 1}}; }

  const Agreement& x;
  const Index M, B, I;
  const Kernels& kernels;
};

// Makes the layer's votes, and routes them by that kernel. From one matrix, all outputs share them.
// Unless they are kept, backward makes them again, and their gradient takes their place.
template <AgreementKernel Kernels::* which, bool is_backward>
void own_votes(const InstructionSet& set, Arguments& given) {
  const AgreementKernel& kernel = set.kernels->*which;
  Agreement layer = read_agreement(given, given.dense(), is_backward);
  float* const kept = read_tape(given, layer, true);
  Agreement x = layer;
  x.shares_votes = !x.weight_stride;
  x.K = x.D;
  x.feature_stride = 1;
  x.output_stride = x.shares_votes ? 0 : x.D;
  x.input_stride = x.shares_votes ? x.D : x.J * x.D;
  x.sample_stride = x.I * x.input_stride;
  x.weight = x.d_weight = nullptr;
  x.weight_stride = 0;
  x.has_bfloat16_inputs = false;
  const Linear linear(set, layer, x.input_stride);
  const Index bytes = is_backward || !kept ? (x.B * x.sample_stride * 4 + 63) / 64 * 64 : 0;
  given.run(bytes + kernel.workspace(x), [&](char* workspace) {
    float *const spare = reinterpret_cast<float*>(workspace), *const votes = kept ? kept : spare;
    x.inputs = votes;
    x.d_inputs = is_backward ? spare : nullptr;
    x.workspace = workspace + bytes;
    if (!is_backward || !kept) linear.forward(votes);
    kernel.run(x);
    if (is_backward) linear.backward(spare);
  });
}

}  // namespace capsroute::binding
