// What kernels.cu provides. Dm and Du are both padded to one of 64, 128, 256 and 512.
#pragma once

#include "../problem.h"

namespace capsroute::gpu {

using Bits = std::uint16_t;  // a float16 or a bfloat16

// A row of scores has room for a multiple of this many capsules.
constexpr int kScorePadding = 32;

// `Tape` of capsroute/backends/gpu_tape.py: for each iteration, a row for each (sample, token, j).
// Without a backward pass to come, there are only `pearson` and `logits`, for one iteration.
struct Tape {
  Bits *m, *query, *z, *pooled, *gate;
  float *pearson, *agreement, *logits, *row_scalars;
  float* statistics;  // where forward puts them, if the inputs bring none
};

// Laid out like the tape. d_x is the gradient of the loss with respect to x.
struct Gradients {
  const Bits* d_out;
  Bits *d_gate, *d_pooled, *d_query, *d_z;
  Bits *weights, *d_scores, *d_agreement;
  float *d_weights, *d_logits;  // scratch, for one iteration
  float* d_context;             // for each j
  Bits* d_capsules;             // null if not wanted
};

struct Problem {
  Sizes sizes;
  Options options;
  InputsOf<Bits> in;
  Tape tape;
};

struct Place {
  bool is_bfloat16;
  int device;
  void* stream;
};

// Each returns CUDA's description of what went wrong, or null. None allocates or waits.
const char* probe(int device);
const char* forward(const Problem&, Bits* out, const Place&);
const char* backward(const Problem&, const Gradients&, const Place&);

}  // namespace capsroute::gpu
