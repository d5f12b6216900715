// What kernels.cpp provides, once for each instruction set, and what it needs of the system.
#pragma once

#include "../problem.h"

namespace capsroute {

// Dm and Du are multiples of this, and so is the length of a row of scores.
constexpr Index kPadding = 16;

struct Dimensions : Sizes {
  Index Dv;                               // padded; 0 where the weights are folded
  Index context_features, vote_features;  // Dm and Dv before padding
  bool has_bfloat16_capsules, has_bfloat16_weights;
  bool has_few_capsules;  // If so, the weights are applied to each capsule once, not to each iteration's s.
  bool has_projections;   // That was done ahead of the call, and each capsule's statistics hold the results.
  bool has_bfloat16_context, has_bfloat16_biases;  // The result is like the context.
  bool wants_capsule_gradient;

  __attribute__((always_inline)) bool is_folded() const { return Dv == 0; }
  // Of a capsule's gate and its z, side by side. A single iteration needs no z.
  __attribute__((always_inline)) Index projected_width() const { return iterations > 1 ? Dm + Du : Dm; }
};

// None of these is padded, and all but the statistics may be in bfloat16.
// Unfolded, gate_weight is W_v, [Dm, Dv], and gram_weight is W, [J, Dv, Du].
struct Inputs : InputsOf<float> {
  // Past its moments, from kPadding on, a capsule's statistics may hold [J, projected_width]: W_v W_j u and its z.
  Index statistics_stride;
  float gamma;
};

// What forward keeps for backward, for each of the B T J rows. All null if nothing is kept.
// With R iterations there are 2 R - 1 probes: q_0, z_1, q_1, z_2, q_2 and so on.
struct Tape {
  float* probes;       // [2 R - 1, Du]  the unit query q, and z = gamma W_j^T W_j s
  float* scores;       // [2 R - 1, N padded]  pearson(u, q), and the agreement u . z
  float* pooled;       // [R, Du]  s = w U
  float* votes;        // [R, Dv]  W_j s, if unfolded
  float* gates;        // [R, Dm]
  float* query_norms;  // [R]  the inverse norm of the centred query
};

// Dense, each in the shape and the dtype of its input.
struct Gradients {
  float* context;
  float* capsules;  // null if not wanted
  float* query_weight;
  float* query_bias;
  float* gate_weight;
  float* gate_bias;
  float* gram_weight;  // One of these two is null.
  float* vote_weight;
};

struct Problem {
  Dimensions sizes;
  Options options;
  Inputs in;
  Tape tape;
  int threads;
};

// One call of routing by agreement: forward, or backward if it has d_out. What it lacks is null.
// The inputs are votes [B, I, J, D], or capsules [B, I, K] with a weight. All other tensors are dense, and a
// gradient is like its tensor. Only the kernels for votes take a cosine, and only `across_samples` places
// or a feature_stride other than 1. agreement/samples_last.h has layouts of its own.
// agreement/staging.h says what the kernels themselves get.
struct Agreement {
  Index B, I, J, D, K, iterations;
  bool softmax_over_outputs, detach, squash_output, accumulate, cosine;
  float squash_constant;
  const float* inputs;
  bool shares_votes;  // The inputs are [B, I, D], and there is no weight.
  Index sample_stride, input_stride, output_stride, feature_stride;
  // A convolution's B samples are so many places of each picture, and sample_stride is a picture's.
  Index places, place_stride;
  bool channels_last;   // of what is written
  const float* weight;  // [J, D, K], one [D, K] if its stride is 0, or [I, J, D, K]
  Index weight_stride;
  const float* logits;  // [B, I, J], or one [I, J] if its stride is 0
  Index logit_stride;
  const float* input_weights;              // [B, I]
  const float* bias;                       // [J, D]
  const std::uint8_t *mask, *output_mask;  // [B, I] and [B, J]
  bool has_bfloat16_inputs, has_bfloat16_weight, has_bfloat16_logits;
  bool has_bfloat16_result;
  bool is_float16;  // The votes of one iteration may be, and then so are their result and the gradients of both.
  bool has_pairs;
  Index features, output_features;  // K and D before padding, which staging fills in

  // The tape, [B, iterations, J, ...] with padded widths: forward writes it, and backward reads it.
  float* sums;             // s
  float *pooled, *probes;  // with shared weights: c U, and W^T a unless backward makes it again
  float* normalizers;      // with a weight for each pair: the max and the sum of a softmax over inputs

  float* out;
  const float* d_out;
  float *d_inputs, *d_logits, *d_input_weights, *d_weight, *d_bias;
  const struct Kernels* products;  // whose `linear` makes those with the weights
  int threads;
  char* workspace;
};

struct AgreementKernel {
  Index (*workspace)(const Agreement&);  // bytes
  void (*run)(const Agreement&);
};

// A tensor of three axes, as PyTorch has it.
struct Array {
  void* numbers;  // null for no tensor
  bool is_bfloat16;
  Index sizes[3], strides[3];
  bool is_float16 = false;  // Only agreement/sums.h reads that.
};

constexpr Index kWidestRow = 1024;

struct Kernels {
  Index (*forward_workspace)(const Dimensions&, int threads);  // bytes
  void (*forward)(const Problem&, float* out, char* workspace);
  Index (*backward_workspace)(const Dimensions&, int threads);
  void (*backward)(const Problem&, const float* d_out, const Gradients&, char* workspace);
  // [count, 2] from dense capsules [count, features]
  void (*statistics)(const float* capsules, Index count, Index features, float eps, float* out, int threads);

  // See agreement/linear.h. All are dense but for the order of the first two axes; y and d_y are float32.
  void (*linear)(const Array& x, const Array& W, const Array& y, int threads);
  void (*linear_gradient)(const Array& d_y, const Array& other, const Array& out, bool transposes, int threads);

  AgreementKernel given_votes, shared_weights, paired_weights, across_samples, across_outputs, few_inputs,
      one_iteration, samples_last;
};

// clang-format off
namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512_bf16 { extern const Kernels kernels; }  // without an AgreementKernel
// clang-format on

// Calls job(state, task, worker) for each task, with denormals flushed. Each of the min(tasks, threads) workers has
// its own run of tasks, so that it finds their data in its cache again. If those are several, it then helps the
// others, so that a slow core holds no one up.
using Job = void (*)(const void* state, Index task, int worker);
void run_tasks(Index tasks, int threads, Job job, const void* state);

extern const bool kKeepsThreads;  // If not, run_tasks starts them anew each time.

bool is_amd();

// Asks that a large buffer which is about to be written be faulted in by huge pages.
void prefer_huge_pages(void* start, Index bytes);

}  // namespace capsroute
