// Context-guided routing, backward: the sums over all tiles.
// Each run of tiles sums into partial gradients of its own, and those are added up in a fixed order.
// So the result does not depend on which thread took which run.
#pragma once

#include "../staged.h"
#include "backward_tile.h"

namespace capsroute::CAPSROUTE_ISA::context {

// Calls visit(member of Gradients, its shape) for those that all tiles contribute to.
template <class Visit> void for_weight_gradients(const Dimensions& sizes, const Tiling& tiling, Visit visit) {
  const auto matrices = [&](Index count, Index rows, Index width) {
    return Staged{
        nullptr, sizes.has_bfloat16_weights, count, rows, width, round_up(rows, kPadding), round_up(width, kPadding), 1,
        nullptr};
  };
  const auto bias = [&](Index width) {
    return Staged{nullptr, sizes.has_bfloat16_biases, 1, 1, width, 1, round_up(width, kPadding), 1, nullptr};
  };
  const Index J = sizes.J, Dm = sizes.context_features, Du = sizes.features, Dv = sizes.vote_features;
  visit(&Gradients::query_bias, bias(Du));
  visit(&Gradients::gate_bias, bias(Dm));
  if (writes_matrices(tiling)) return;
  visit(&Gradients::query_weight, matrices(1, Du, Dm));
  visit(&Gradients::gate_weight, sizes.is_folded() ? matrices(J, Dm, Du) : matrices(1, Dm, Dv));
  if (sizes.is_folded()) visit(&Gradients::gram_weight, matrices(J, Du, Du));
  else visit(&Gradients::vote_weight, matrices(J, Dv, Du));
}

// The first run's gradients: the results themselves, or padded copies in float32, which the later runs' follow.
struct FirstGradients : Gradients {
  Staged copies[6];
  int count = 0;

  FirstGradients(const Dimensions& sizes, const Tiling& tiling, const Gradients& results, Arena& arena)
      : Gradients(results) {
    const auto stage = [&](auto member, Staged like, Index parts) {
      if (!like.differs()) return;
      like.given = results.*member;
      like.parts = parts;
      this->*member = like.copy = arena.take<float>(parts * like.size());
      copies[count++] = like;
    };
    for_weight_gradients(sizes, tiling, [&](auto member, const Staged& like) { stage(member, like, tiling.partials); });
    const Index rows = sizes.B * sizes.N;
    if (converts_capsule_gradient(sizes) && tiling.cuts_samples())
      stage(&Gradients::capsules,
            {nullptr, sizes.has_bfloat16_capsules, 1, rows, sizes.features, rows, sizes.Du, 1, nullptr}, 1);
  }
};

// Those of any later run. Its capsules are those of the sample that it takes over, half done, from the run before it.
struct PartialGradients : Gradients {
  PartialGradients(const Dimensions& sizes, const Tiling& tiling, Arena& arena) : Gradients{} {
    capsules = arena.take<float>(tiling.cuts_samples() ? sizes.N * sizes.Du : 0);
    for_weight_gradients(sizes, tiling, [&](auto member, const Staged& like) {
      if (!like.differs()) this->*member = arena.take<float>(like.size());
    });
  }
};

inline Index backward_workspace(const Dimensions& sizes, int threads) {
  const Tiling tiling(sizes, threads, true);
  Arena arena;
  Weights(sizes, Inputs{}, false, tiling, arena);
  FirstGradients(sizes, tiling, {}, arena);
  return arena.bytes + tiling.workers * scratch_bytes<BackwardScratch>(sizes, tiling) +
         (tiling.partials - 1) * scratch_bytes<PartialGradients>(sizes, tiling);
}

inline void backward(const Problem& problem, const float* d_out, const Gradients& results, char* workspace) {
  const Dimensions& sizes = problem.sizes;
  const Tiling tiling(sizes, problem.threads, true);
  const Index sample_floats = sizes.N * sizes.Du;
  Arena arena(workspace);
  const Weights weights(sizes, problem.in, false, tiling, arena);
  weights.pack(problem.threads);
  const FirstGradients grads(sizes, tiling, results, arena);
  workspace += arena.bytes;
  char* const partial_space = workspace + tiling.workers * scratch_bytes<BackwardScratch>(sizes, tiling);
  const auto sums_of = [&](Index run) -> Gradients {
    if (run == 0) return grads;
    Gradients sums = scratch_of<PartialGradients>(run - 1, sizes, tiling, partial_space);
    for_weight_gradients(sizes, tiling, [&](auto member, const Staged& like) {
      if (like.differs()) sums.*member = grads.*member + run * like.size();
    });
    return sums;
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
        if (!converts_capsule_gradient(sizes) || tiling.cuts_samples()) {
          pass.write_capsule_gradient(p, b == inherited ? sums.capsules : grads.capsules + b * sample_floats, write);
          continue;
        }
        pass.write_capsule_gradient(p, scratch.d_U, write);
        const Index start = b * sizes.N * sizes.features;
        with_numbers(grads.capsules, sizes.has_bfloat16_capsules, [&](auto* numbers) {
          for (Index n = 0; n < sizes.N; n++)
            convert(numbers + start + n * sizes.features, scratch.d_U + n * sizes.Du, sizes.features);
        });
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
      for_weight_gradients(sizes, tiling, [&](auto member, const Staged& like) {
        if (!like.differs())
          add_slice(grads.*member, part.*member, like.size());  // A copy's are added as it is written.
      });
      if (const Index b = inherited_sample(run); b >= 0 && grads.capsules)
        add_slice(grads.capsules + b * sample_floats, part.capsules, sample_floats);
    }
  });
  for (int n = 0; n < grads.count; n++) grads.copies[n].write(problem.threads);
}

}  // namespace capsroute::CAPSROUTE_ISA::context
