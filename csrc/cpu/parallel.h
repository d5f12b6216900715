// Threads, and the scratch memory that they work in.
#pragma once

#include "simd/matrix.h"

namespace capsroute::CAPSROUTE_ISA {

// Hands out consecutive pieces of a workspace. Without one, it only measures them.
class Arena {
 public:
  explicit Arena(char* workspace = nullptr) : workspace_(workspace) {}

  template <class T> T* take(Index count) {
    T* piece = workspace_ ? reinterpret_cast<T*>(workspace_ + bytes) : nullptr;
    bytes += round_up(count * Index(sizeof(T)), 64);
    return piece;
  }

  // One cache line between rows keeps a column from falling into a single cache set.
  Rows rows(Index count, Index width) { return {take<float>(count * (width + kPadding)), width + kPadding}; }

  Index bytes = 0;

 private:
  char* workspace_;
};

// Scratch that a thread keeps, so that it needs neither fresh pages nor a deep stack. As a thread_local itself, that of
// every instruction set would be filled with zeros in every thread.
template <class Scratch> Scratch& of_this_thread() {
  struct alignas(64) Aligned : Scratch {};
  static thread_local struct Owner {
    Aligned* const scratch = new Aligned;
    ~Owner() { delete scratch; }
  } owner;
  return *owner.scratch;
}

// Room for each thread's part of a small sum.
struct Partials {
  static constexpr Index kFloats = 32 << 10;
  float sums[kFloats];
};

template <class Body> void in_parallel(Index tasks, int threads, const Body& body) {
  const Job call = [](const void* state, Index task, int worker) { (*static_cast<const Body*>(state))(task, worker); };
  run_tasks(tasks, threads, call, &body);
}

// Calls body(first, count, split) for splits of whole cache lines. A thread always gets the same one.
template <class Body> void in_splits(Index end, int splits, const Body& body) {
  if (splits == 1) return body(0, end, 0);
  const auto edge = [&](Index split) { return min(end, ceil_div(end, kPadding) * split / splits * kPadding); };
  in_parallel(splits, splits, [&](Index split, int) {
    if (edge(split) < edge(split + 1)) body(edge(split), edge(split + 1) - edge(split), split);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA
