// What kernels.cu provides. Dm and Du are both padded to one of 64, 128, 256 and 512.
#pragma once

#include "../problem.h"

namespace capsroute::gpu {

using Bits = std::uint16_t;  // a float16 or a bfloat16

// A row of scores has room for a multiple of this many capsules.
constexpr int kScorePadding = 32;

constexpr int kRows = 16;  // the tokens of a tile

enum class Plan {
  kStreamed,  // A block takes one tile, and reads the capsules from global memory for each product.
  kResident,  // It keeps as many capsules as fit in shared memory.
  kPaired,    // It does so for two tiles, which share each load of the weights.
};

constexpr int kWidestResident = 256;  // Wider blocks have too few registers for each thread.

// `Tape` of capsroute/context/tape.py: for each iteration, a row for each (sample, token, j).
// Without a backward pass to come, there are only `pearson` and `logits`, for one iteration.
struct Tape {
  Bits *m, *query, *z, *pooled, *gate;
  float *pearson, *agreement, *logits, *row_scalars;
  float* statistics;  // where forward puts them, if the inputs bring none
  CAPSROUTE_MEMBERS(m, query, z, pooled, gate, pearson, agreement, logits, row_scalars, statistics)
};

// Laid out like the tape. d_x is the gradient of the loss with respect to x.
struct Gradients {
  const Bits* d_out;
  Bits *d_gate, *d_pooled, *d_query, *d_z;
  Bits *weights, *d_scores, *d_agreement;
  float *d_weights, *d_logits;  // scratch, for one iteration
  // Each tile's sum of d_score pearson for each capsule: [B, tiles, J, N padded]. It must be null
  // for kStreamed, and may be if d_capsules is.
  float* norm_sums;
  float* d_m;        // for each j; null if J is 1
  Bits* d_context;   // null unless J is 1
  Bits* d_capsules;  // null if not wanted
  CAPSROUTE_MEMBERS(d_out, d_gate, d_pooled, d_query, d_z, weights, d_scores, d_agreement, d_weights, d_logits,
                    norm_sums, d_m, d_context, d_capsules)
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
  CAPSROUTE_MEMBERS(is_bfloat16, device, stream)
};

// Each returns CUDA's description of what went wrong, or null. None allocates or waits.
const char* probe(int device);
const char* forward(Plan, const Problem&, Bits* out, const Place&);
const char* backward(Plan, const Problem&, const Gradients&, const Place&);

}  // namespace capsroute::gpu
