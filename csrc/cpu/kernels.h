// What kernels.cpp provides, once for each instruction set, and what it needs of the system.
#pragma once

#include "../problem.h"

namespace capsroute {

// Dm and Du are multiples of this, and so is the length of a row of scores.
constexpr Index kPadding = 16;

using Inputs = InputsOf<float>;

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

// One call of routing by agreement. A new member also needs its name in binding.cpp.
struct Votes {
  Index B, I, J, D;  // D is padded with zeros
  Index iterations;
  bool softmax_over_outputs, detach, squash_output;
  Index sample_stride, input_stride, output_stride;
  const float* votes;           // [B, I, J, D]
  const float* initial_logits;  // [I, J]
  const std::uint8_t* mask;     // [B, I], or null
  float* pooled;                // [B, iterations, J, D]  each s: forward writes it, backward reads it
};

struct Kernels {
  Index (*forward_workspace)(const Sizes&, int threads);  // bytes
  void (*forward)(const Problem&, float* out, char* workspace);
  Index (*backward_workspace)(const Sizes&, int threads);
  void (*backward)(const Problem&, const float* d_out, const Gradients&, char* workspace);

  Index (*agreement_workspace)(const Votes&, int threads);
  void (*agree)(const Votes&, int threads, float* out, char* workspace);
  // d_logits is [B, I, J], or null.
  void (*undo_agreement)(const Votes&, int threads, const float* d_out, float* d_votes, float* d_logits,
                         char* workspace);
};

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }

// Calls job(state, task, worker) for each task, with denormals flushed. Each of the
// min(tasks, threads) workers takes the next task when it is free, so a slow core holds no one up.
using Job = void (*)(const void* state, Index task, int worker);
void run_tasks(Index tasks, int threads, Job job, const void* state);

// Asks that a large buffer which is about to be written be faulted in by huge pages.
void prefer_huge_pages(void* start, Index bytes);

}  // namespace capsroute
