// Threads, the floating-point mode and paging.
#include "kernels.h"

#include <atomic>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#else
#include <thread>
#endif
#ifdef __SSE__
#include <xmmintrin.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace capsroute {
namespace {

// A sharp softmax makes denormals, which x86 handles very slowly.
struct FlushDenormals {
#ifdef __SSE__
  static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x0040;
  const unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | kFlushToZero | kDenormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

// Of one worker's tasks. It takes them from the first on, and the others from the last.
struct alignas(64) Share {
  std::atomic<Index> taken{0}, stolen{0};
};

}  // namespace

#ifdef _OPENMP
const bool kKeepsThreads = true;
#else
const bool kKeepsThreads = false;
#endif

void run_tasks(Index tasks, int threads, Job job, const void* state) {
  const int workers = tasks < threads ? int(tasks) : threads;
  if (workers <= 1) {
    [[maybe_unused]] const FlushDenormals mode;
    for (Index task = 0; task < tasks; task++) job(state, task, 0);
    return;
  }
  std::vector<Share> shares(workers);
  const auto work = [&](int worker) {
    [[maybe_unused]] const FlushDenormals mode;
    if (tasks == workers) return job(state, worker, worker);
    for (int n = 0; n < workers; n++) {
      const int owner = (worker + n) % workers;
      Index begin = owner * tasks / workers, end = (owner + 1) * tasks / workers;
      for (const Index count = end - begin; shares[owner].taken++ < count;)
        job(state, n == 0 ? begin++ : end - ++shares[owner].stolen, worker);
    }
  };
#ifdef _OPENMP
  // The team keeps PyTorch's size: a smaller one would end threads that it then starts again.
  const int team = threads > omp_get_max_threads() ? threads : omp_get_max_threads();
#pragma omp parallel for num_threads(team) schedule(static, 1)
  for (int worker = 0; worker < workers; worker++) work(worker);
#else
  std::vector<std::thread> team;
  for (int worker = 1; worker < workers; worker++) team.emplace_back(work, worker);
  work(0);
  for (std::thread& thread : team) thread.join();
#endif
}

bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void prefer_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  const std::uintptr_t first = (address + kHugePage - 1) / kHugePage * kHugePage;
  const std::uintptr_t last = (address + bytes) / kHugePage * kHugePage;
  if (start && first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace capsroute
