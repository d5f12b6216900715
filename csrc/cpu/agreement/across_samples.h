// Routing from given votes, for many small problems or narrow votes. It is that of tile.h with a lane for each
// sample, so nothing is padded or summed across lanes.
#pragma once

#include "lanes.h"
#include "tile.h"

namespace capsroute::CAPSROUTE_ISA::agreement::across_samples {

constexpr Index kVotesForATask = 2048;  // vectors; fewer would not pay for handing the task out

inline Index votes_each(const Agreement& x) { return x.shares_votes ? 1 : x.J; }

// The optional tensors of up to kLanes samples.
struct Samples {
  static constexpr bool kLanesAreOutputs = false;
  const Agreement& x;
  const Index first, count;

  IntVec has_input(Index i) const { return is_set(x.mask, i, x.I); }
  IntVec has_output(Index j) const { return is_set(x.output_mask, j, x.J); }
  Vec bias(Index k) const { return splat(x.bias[k]); }

  void read_weights(Vec* to) const { Lanes(Layout::dense(x.I), first, count).read(to, x.input_weights); }
  void read_logits(Vec* to) const {
    Lanes({1, 1, x.I * x.J, x.logit_stride, 0, 0, 1}, first, count).read(to, x.logits, x.has_bfloat16_logits);
  }
  void write_d_weights(const Vec* from) const {
    Lanes(Layout::dense(x.I), first, count).write(x.d_input_weights, false, from);
  }
  void write_d_logits(const Vec* from) const {
    Lanes(Layout::dense(x.I * x.J), first, count).write(x.d_logits, x.has_bfloat16_logits, from);
  }

  // Not in the lanes past the last sample.
  IntVec is_set(const std::uint8_t* mask, Index k, Index size) const {
    IntVec lanes{};
    for (Index b = 0; b < count; b++) lanes[b] = !mask || mask[(first + b) * size + k] ? -1 : 0;
    return lanes;
  }
};

inline Layout layout_of_votes(const Agreement& x) {
  return {x.I,      votes_each(x), x.D, x.sample_stride, x.input_stride, x.output_stride, x.feature_stride,
          x.places, x.place_stride};
}

// Dense, as a convolution has it: [pictures, I, J, D, places], or [pictures, I, places, J, D].
inline Layout layout_of_gradient(const Agreement& x) {
  const Index P = x.places, each = x.J * x.D;
  if (x.shares_votes) return Layout::dense(x.I * x.D);
  if (x.channels_last) return {x.I, x.J, x.D, x.I * P * each, P * each, x.D, 1, P, each};
  return {x.I, x.J, x.D, x.I * each * P, each * P, x.D * P, P, P, 1};
}

// Dense, as the next convolution wants it: [pictures, J, D, places], or [pictures, J, places, D].
inline Layout layout_of_result(const Agreement& x) {
  const Index P = x.places;
  return {1, x.J, x.D, x.J * x.D * P, 0, x.D * P, x.channels_last ? 1 : P, P, x.channels_last ? x.D : 1};
}

// The tiles that are read and written together: several where the samples are last in memory.
// Where there are tasks to spare they may fill L2, since memory is slow to give one cache line of each row.
inline Index tiles_at_once(const Agreement& x) {
  const Index vectors = (x.B >= 1024 * x.threads ? 8 : 2) * kVotesForATask;
  const Index fitting = layout_of_votes(x).has_samples_last() ? vectors / ((x.I + 1) * x.J * x.D) : 1;
  Index tiles = 1;
  while (2 * tiles <= min(fitting, kMostTiles)) tiles *= 2;
  return tiles;
}

struct Scratch {
  Tile<Samples> tile;
  Vec *votes, *results;
  Scratch(const Agreement& x, Arena& arena)
      : tile(x, arena), votes(arena.take<Vec>(tiles_at_once(x) * layout_of_votes(x).size())),
        results(arena.take<Vec>(tiles_at_once(x) * x.J * x.D)) {}
};

inline Index scratch_bytes(const Agreement& x) {
  Arena arena;
  Scratch(x, arena);
  return arena.bytes;
}

// Whole rows of d_bias, which has one for each kPadding samples, so that its sum has a fixed order.
inline Index samples_for_a_task(const Agreement& x) {
  const Index samples = kLanes * ceil_div(kVotesForATask, (x.I + 1) * x.J * x.D);
  return round_up(samples, max(kLanes * tiles_at_once(x), x.d_bias ? kPadding : 1));
}

inline Index workspace(const Agreement& x) {
  return min<Index>(x.threads, ceil_div(x.B, samples_for_a_task(x))) * scratch_bytes(x);
}

inline void run(const Agreement& x) {
  const Index samples = samples_for_a_task(x), step = kLanes * tiles_at_once(x), bytes = scratch_bytes(x);
  const Index each = x.J * x.D;
  in_parallel(ceil_div(x.B, samples), x.threads, [&](Index task, int worker) {
    Arena arena(x.workspace + worker * bytes);
    auto [tile, votes, results] = Scratch(x, arena);
    clear(tile.d_bias, x.d_bias ? each : 0);
    for (Index first = task * samples, end = min(x.B, first + samples); first < end; first += step) {
      const Index count = min(step, end - first);
      const Lanes of_result(layout_of_result(x), first, count);
      Lanes(layout_of_votes(x), first, count).read(votes, x.inputs, x.has_bfloat16_inputs);
      if (x.d_out) of_result.read(results, x.d_out, x.has_bfloat16_result);
      for (Index n = 0; n * kLanes < count; n++)
        tile.run({x, first + n * kLanes, min<Index>(kLanes, count - n * kLanes)}, votes + n * layout_of_votes(x).size(),
                 results + n * each);
      if (x.d_out) Lanes(layout_of_gradient(x), first, count).write(x.d_inputs, x.has_bfloat16_inputs, votes);
      else of_result.write(x.out, x.has_bfloat16_result, results);
    }
    for (Index k = 0; k < each && x.d_bias; k++)
      x.d_bias[task * samples / kPadding * each + k] = sum_lanes(tile.d_bias[k]);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::across_samples
