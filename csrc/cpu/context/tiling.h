// How the work is cut up: tiles of tokens, workers, and each worker's scratch memory.
#pragma once

#include "../parallel.h"
#include "../simd/products.h"

namespace capsroute::CAPSROUTE_ISA::context {

// Either several whole samples' tokens or some of one sample's. Its rows are (token, j) pairs.
struct Tile {
  Index first_sample, samples;
  Index first_token;  // counted over the whole batch
  Index tokens_per_sample;
  int splits;  // the threads that share it
  Index tokens() const { return samples * tokens_per_sample; }
};

// Depends on the sizes and the thread count alone, so sums are always taken in the same order.
class Tiling {
 public:
  Tiling(const Dimensions& sizes, int threads, bool is_backward = false)
      : splits(splits_for(sizes, threads, is_backward)), B(sizes.B), T(sizes.T) {
    // Enough rows to pay for a pass over the weights, and few enough capsules to stay in the cache.
    // Narrow rows also have the reading of their capsules to pay for, and more of them fit.
    const Index weight = sizes.Dm * sizes.Du;
    const bool is_narrow = sizes.iterations * (sizes.Dm + sizes.Du + sizes.N) <= 512;
    const Index rows = is_narrow ? 192 : weight >= 512 * 512 || sizes.has_few_capsules ? 96 : 48;
    const Index fitting = max<Index>(512 * 1024, 3 * weight) / max<Index>(sizes.N * sizes.Du, 1);
    const Index tokens = min(max<Index>(rows / sizes.J, 12), ceil_div(B * T, threads));
    parts_ = splits > 1 ? 1 : ceil_div(T, tokens);
    if (parts_ > 1) {
      if (B * parts_ % threads && B < 4 * threads) parts_ = min(T, round_up(parts_, threads));
      tiles = B * parts_;
    } else {
      tiles = splits > 1 ? 1 : min(B, round_up(ceil_div(B, max<Index>(min(tokens / T, fitting), 1)), threads));
    }
    workers = int(min<Index>(threads, tiles));
    partials = max<Index>(workers, min<Index>(tiles / 6, 6 * workers));
    most_samples = ceil_div(B, tiles);
    most_rows = most_samples * ceil_div(T, parts_) * sizes.J;
    packs_weights = B * T >= 128 && splits == 1;
  }

  Tile tile(Index i) const {
    if (!cuts_samples()) {
      const Index first = i * B / tiles;
      return {first, (i + 1) * B / tiles - first, first * T, T, splits};
    }
    const Index sample = i / parts_, part = i % parts_, first = part * T / parts_;
    return {sample, 1, sample * T + first, (part + 1) * T / parts_ - first, splits};
  }

  Index first_tile(Index run) const { return run * tiles / partials; }
  bool cuts_samples() const { return parts_ > 1; }
  bool starts_sample(const Tile& tile) const { return tile.first_token % T == 0; }

  int splits;  // Above 1, there is one tile, and that many threads share each of its products.
  bool packs_weights;
  Index tiles;
  Index partials;  // of the gradients, each summed by its own run of tiles
  int workers;
  Index most_samples, most_rows;

 private:
  // With few rows, threads that took some each would all read all weights, and all of a sample.
  static int splits_for(const Dimensions& sizes, int threads, bool is_backward) {
    constexpr Index kFloatsWorthAThread = 16 << 10;
    const Index width = min(sizes.Dm, sizes.Du);
    // A single iteration's backward has so little else to do that each thread's own d_W would outweigh it.
    const Index few_rows = max<Index>(is_backward && sizes.iterations == 1 ? width : min<Index>(width / 4, 127), 32);
    const Index splits = min<Index>(threads, max(sizes.N, sizes.Dm) * sizes.Du / kFloatsWorthAThread);
    const bool is_worth_it = splits >= 2 * sizes.B || (splits == threads && sizes.B * sizes.N <= 3 * sizes.Dm);
    return kKeepsThreads && sizes.B * sizes.T * sizes.J <= few_rows && is_worth_it ? int(splits) : 1;
  }

  Index B, T, parts_;
};

template <class Scratch> Index scratch_bytes(const Dimensions& sizes, const Tiling& tiling) {
  Arena arena;
  Scratch(sizes, tiling, arena);
  return arena.bytes;
}

template <class Scratch>
Scratch scratch_of(Index owner, const Dimensions& sizes, const Tiling& tiling, char* workspace) {
  Arena arena(workspace + owner * scratch_bytes<Scratch>(sizes, tiling));
  return Scratch(sizes, tiling, arena);
}

}  // namespace capsroute::CAPSROUTE_ISA::context
