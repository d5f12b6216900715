// Picks the kernels for a call's dtype and width, and launches them.
#include "backward.h"
#include "capsule_gradient.h"
#include "forward.h"

namespace capsroute::gpu {
namespace {

Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
Index tiles(const Sizes& sizes) { return sizes.B * ceil_div(sizes.T, kRows) * sizes.J; }

template <class Real, int D> struct Launchers {
  static const char* forward(Problem problem, Bits* out, const Place& place) {
    const Index capsules = problem.sizes.B * problem.sizes.N;
    if (!problem.in.statistics && capsules > 0) {
      const Index blocks = ceil_div(capsules, kMeasuredCapsules);
      if (const char* error = launch(measure_capsules<Real, D>, blocks, kMeasuringThreads, place, problem))
        return error;
      problem.in.statistics = problem.tape.statistics;
    }
    return launch(route<Real, D>, tiles(problem.sizes), D, place, problem, out);
  }

  static const char* backward(Problem problem, const Gradients& grads, const Place& place) {
    if (!problem.in.statistics) problem.in.statistics = problem.tape.statistics;
    const char* error = launch(undo_route<Real, D>, tiles(problem.sizes), D, place, problem, grads);
    if (error || !grads.d_capsules) return error;
    const Index blocks = problem.sizes.B * ceil_div(problem.sizes.N, D);
    return launch(capsule_gradient<Real, D>, blocks, D, place, problem, grads);
  }
};

template <class Real, class Call> const char* for_width(Index width, Call call) {
  switch (width) {
    case 64: return call(Launchers<Real, 64>{});
    case 128: return call(Launchers<Real, 128>{});
    case 256: return call(Launchers<Real, 256>{});
    case 512: return call(Launchers<Real, 512>{});
    default: return "there is no kernel of this width";
  }
}

template <class Call> const char* dispatch(const Problem& problem, const Place& place, Call call) {
  const Index width = problem.sizes.Du;
  return place.is_bfloat16 ? for_width<BFloat16>(width, call) : for_width<Float16>(width, call);
}

}  // namespace

const char* probe(int device) { return check_loads(route<BFloat16, 64>, device); }

const char* forward(const Problem& problem, Bits* out, const Place& place) {
  return dispatch(problem, place, [&](auto kernels) { return kernels.forward(problem, out, place); });
}

const char* backward(const Problem& problem, const Gradients& grads, const Place& place) {
  return dispatch(problem, place, [&](auto kernels) { return kernels.backward(problem, grads, place); });
}

}  // namespace capsroute::gpu
