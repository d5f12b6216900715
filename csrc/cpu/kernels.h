// What kernels.cpp provides, once for each instruction set, and what it needs of the system.
#pragma once

#include "../problem.h"

namespace capsroute {

struct Kernels {
  Index (*forward_workspace)(const Sizes&, int threads);  // bytes
  void (*forward)(const Problem&, float* out, char* workspace);
  Index (*backward_workspace)(const Sizes&, int threads);
  void (*backward)(const Problem&, const float* d_out, const Gradients&, char* workspace);
};

namespace portable { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }

// Calls job(state, worker) for each worker, on a team of `threads`, with denormals flushed.
void run_workers(int workers, int threads, void (*job)(const void*, int), const void* state);

// Asks that a large buffer which is about to be written be faulted in by huge pages.
void prefer_huge_pages(void* start, Index bytes);

}  // namespace capsroute
