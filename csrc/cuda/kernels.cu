// Picks the kernels for a call's plan, dtype and width, and launches them.
#include <algorithm>

#include "backward.h"
#include "capsule_gradient.h"
#include "forward.h"

namespace capsroute::gpu {
namespace {

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

template <class Real, int D, Plan plan> struct Launchers {
  static const char* forward(Problem problem, Bits* out, const Place& place) {
    const Index capsules = problem.sizes.B * problem.sizes.N;
    if (problem.in.statistics) problem.tape.statistics = nullptr;
    else problem.in.statistics = problem.tape.statistics;
    if (!kIsResident<plan> && problem.tape.statistics && capsules > 0) {
      const Index blocks = ceil_div(capsules, kMeasuredCapsules);
      if (const char* error = launch(measure_capsules<Real, D>, blocks, kMeasuringThreads, 0, place, problem))
        return error;
    }
    return launch_on_tiles<route<Real, D, plan>>(place, problem, out);
  }

  static const char* backward(Problem problem, const Gradients& grads, const Place& place) {
    if (!problem.in.statistics) problem.in.statistics = problem.tape.statistics;
    const char* error = launch_on_tiles<route_backward<Real, D, plan>>(place, problem, grads);
    if (error || !grads.d_capsules) return error;
    const Index blocks = problem.sizes.B * ceil_div(problem.sizes.N, D);
    return launch(capsule_gradient<Real, D>, blocks, D, 0, place, problem, grads);
  }

  // With room for all slabs of a block's samples, or for as many as the card allows.
  template <auto kernel, class Results>
  static const char* launch_on_tiles(const Place& place, const Problem& problem, Results results) {
    const Sizes& sizes = problem.sizes;
    const Index tiles = ceil_div(sizes.T, kRows), blocks = ceil_div(sizes.B * tiles, kTilesOf<plan>) * sizes.J;
    int slabs = 0, bytes = 0;
    if constexpr (kIsResident<plan>) {
      constexpr int kOperandBytes = sizeof(Shared<D, plan>), kSlabBytes = SharedSlab<D>::kBytes;
      if (std::max(sizes.iterations * sizes.B * sizes.T * sizes.J, sizes.N + kScorePadding) >> 32)
        return "this plan counts rows and capsules in 32 bits";
      int most_bytes;
      if (const char* error = opt_in_to_shared_memory<kernel>(place.device, most_bytes)) return error;
      const Index samples = sizes.B > 1 && tiles % kTilesOf<plan> ? 2 : 1;
      const Index fitting = std::max(most_bytes - kOperandBytes, 0) / kSlabBytes;
      slabs = int(std::min(samples * ceil_div(sizes.N, kColumns), fitting));
      bytes = kOperandBytes + slabs * kSlabBytes;
    }
    return launch(kernel, blocks, D, bytes, place, problem, results, slabs);
  }
};

template <class Real, int D, class Call> const char* for_plan(Plan plan, Call call) {
  if (plan == Plan::kStreamed) return call(Launchers<Real, D, Plan::kStreamed>{});
  if constexpr (D <= kWidestResident) {
    if (plan == Plan::kResident) return call(Launchers<Real, D, Plan::kResident>{});
    if (plan == Plan::kPaired) return call(Launchers<Real, D, Plan::kPaired>{});
  }
  return "this plan has no kernel of this width";
}

template <class Real, class Call> const char* for_width(Index width, Plan plan, Call call) {
  switch (width) {
    case 64:
      return for_plan<Real, 64>(plan, call);
    case 128:
      return for_plan<Real, 128>(plan, call);
    case 256:
      return for_plan<Real, 256>(plan, call);
    case 512:
      return for_plan<Real, 512>(plan, call);
    default:
      return "there is no kernel of this width";
  }
}

template <class Call> const char* dispatch(Plan plan, const Problem& problem, const Place& place, Call call) {
  const Index width = problem.sizes.Du;
  return place.is_bfloat16 ? for_width<BFloat16>(width, plan, call) : for_width<Float16>(width, plan, call);
}

}  // namespace

const char* probe(int device) { return check_loads(route<BFloat16, 64, Plan::kStreamed>, device); }

const char* forward(Plan plan, const Problem& problem, Bits* out, const Place& place) {
  return dispatch(plan, problem, place, [&](auto kernels) { return kernels.forward(problem, out, place); });
}

const char* backward(Plan plan, const Problem& problem, const Gradients& grads, const Place& place) {
  return dispatch(plan, problem, place, [&](auto kernels) { return kernels.backward(problem, grads, place); });
}

}  // namespace capsroute::gpu
