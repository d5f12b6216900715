// Context-guided routing, backward: the sums over all tiles.
// Each run of tiles sums into partial gradients of its own, and those are added up in a fixed order.
// So the result does not depend on which thread took which run.
#pragma once

#include "backward_tile.h"

namespace capsroute::CAPSROUTE_ISA::context {

// Calls visit(member of Gradients, its size) for those that all tiles contribute to.
template <class Visit> void for_weight_gradients(const Dimensions& sizes, Visit visit) {
  visit(&Gradients::query_weight, sizes.Du * sizes.Dm);
  visit(&Gradients::query_bias, sizes.Du);
  visit(&Gradients::gate_weight, sizes.Dm * (sizes.is_folded() ? sizes.J * sizes.Du : sizes.Dv));
  visit(&Gradients::gate_bias, sizes.Dm);
  if (sizes.is_folded()) visit(&Gradients::gram_weight, sizes.J * sizes.Du * sizes.Du);
  else visit(&Gradients::vote_weight, sizes.J * sizes.Dv * sizes.Du);
}

// The gradients of any run but the first, which writes the results themselves.
// Its capsules are those of the sample that it takes over, half done, from the run before it.
struct PartialGradients : Gradients {
  PartialGradients(const Dimensions& sizes, const Tiling& tiling, Arena& arena) : Gradients{} {
    capsules = arena.take<float>(tiling.cuts_samples() ? sizes.N * sizes.Du : 0);
    for_weight_gradients(sizes, [&](auto member, Index size) { this->*member = arena.take<float>(size); });
  }
};

inline Index backward_workspace(const Dimensions& sizes, int threads) {
  const Tiling tiling(sizes, threads);
  return packed_bytes(sizes, false, tiling) + tiling.workers * scratch_bytes<BackwardScratch>(sizes, tiling) +
         (tiling.partials - 1) * scratch_bytes<PartialGradients>(sizes, tiling);
}

inline void backward(const Problem& problem, const float* d_out, const Gradients& grads, char* workspace) {
  const Dimensions& sizes = problem.sizes;
  const Tiling tiling(sizes, problem.threads);
  const Index sample_floats = sizes.N * sizes.Du;
  Arena arena(workspace);
  const Weights weights(sizes, problem.in, false, tiling, arena);
  weights.pack(problem.threads);
  workspace += arena.bytes;
  char* const partial_space = workspace + tiling.workers * scratch_bytes<BackwardScratch>(sizes, tiling);
  const auto sums_of = [&](Index run) -> Gradients {
    if (run == 0) return grads;
    return scratch_of<PartialGradients>(run - 1, sizes, tiling, partial_space);
  };
  const auto inherited_sample = [&](Index run) {
    const Tile first = tiling.tile(tiling.first_tile(run));
    return tiling.starts_sample(first) ? Index(-1) : first.first_sample;
  };

  in_parallel(tiling.partials, problem.threads, [&](Index run, int worker) {
    const auto scratch = scratch_of<BackwardScratch>(worker, sizes, tiling, workspace);
    const Gradients sums = sums_of(run);
    const Index first_tile = tiling.first_tile(run), inherited = inherited_sample(run);
    for (Index i = first_tile; i < tiling.first_tile(run + 1); i++) {
      const Tile tile = tiling.tile(i);
      const BackwardTile pass(problem, weights, tile, scratch);
      pass.run(d_out, grads.context);
      const Write write = i == first_tile || tiling.starts_sample(tile) ? Write::kReplace : Write::kAdd;
      for (Index p = 0; p < tile.samples && grads.capsules; p++) {
        const Index b = tile.first_sample + p;
        float* d_U = b == inherited ? sums.capsules : grads.capsules + b * sample_floats;
        pass.write_capsule_gradient(p, d_U, write);
      }
      pass.write_weight_gradients(sums, i == first_tile ? Write::kReplace : Write::kAdd);
    }
  });

  const int slices = tiling.workers;
  in_parallel(slices, problem.threads, [&](Index slice, int) {
    const auto add_slice = [&](float* sum, const float* part, Index size) {
      const Index lines = size / kPadding, begin = slice * lines / slices, end = (slice + 1) * lines / slices;
      add(sum + begin * kPadding, part + begin * kPadding, (end - begin) * kPadding);
    };
    for (Index run = 1; run < tiling.partials; run++) {
      const Gradients part = sums_of(run);
      for_weight_gradients(sizes, [&](auto member, Index size) { add_slice(grads.*member, part.*member, size); });
      if (const Index b = inherited_sample(run); b >= 0 && grads.capsules)
        add_slice(grads.capsules + b * sample_floats, part.capsules, sample_floats);
    }
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::context
