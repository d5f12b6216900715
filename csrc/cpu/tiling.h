// How the work is cut up: tiles of tokens, workers, and each worker's scratch memory.
#pragma once

#include "kernels.h"
#include "products.h"

namespace capsroute::CAPSROUTE_ISA {

// Either several whole pictures' tokens or some of one picture's. Its rows are (token, j) pairs.
struct Tile {
  Index first_picture, pictures;
  Index first_token;  // counted over the whole batch
  Index tokens_per_picture;
  Index tokens() const { return pictures * tokens_per_picture; }
};

// Depends on the sizes and the thread count alone, so sums are always taken in the same order.
class Tiling {
 public:
  // Enough rows to pay for a pass over the weights, and few enough capsules to stay in the cache.
  static constexpr Index kRows = 48, kCapsuleFloats = 512 * 1024;

  Tiling(const Sizes& sizes, int threads) : B(sizes.B), T(sizes.T) {
    const Index tokens = min(max<Index>(kRows / sizes.J, 12), ceil_div(B * T, threads));
    parts_ = ceil_div(T, tokens);
    if (parts_ > 1) {
      if (B * parts_ % threads && B < 4 * threads) parts_ = min(T, round_up(parts_, threads));
      tiles = B * parts_;
    } else {
      const Index fitting = kCapsuleFloats / max<Index>(sizes.N * sizes.Du, 1);
      tiles = min(B, round_up(ceil_div(B, max<Index>(min(tokens / T, fitting), 1)), threads));
    }
    workers = int(min<Index>(threads, tiles));
    shares = max<Index>(workers, min<Index>(tiles / 6, 6 * workers));
    most_pictures = ceil_div(B, tiles);
    most_rows = most_pictures * ceil_div(T, parts_) * sizes.J;
  }

  Tile tile(Index i) const {
    if (!splits_pictures()) {
      const Index first = i * B / tiles;
      return {first, (i + 1) * B / tiles - first, first * T, T};
    }
    const Index picture = i / parts_, part = i % parts_, first = part * T / parts_;
    return {picture, 1, picture * T + first, (part + 1) * T / parts_ - first};
  }

  Index first_tile(Index share) const { return share * tiles / shares; }
  bool splits_pictures() const { return parts_ > 1; }
  bool starts_picture(const Tile& tile) const { return tile.first_token % T == 0; }

  Index tiles;
  Index shares;  // runs of tiles, each of which sums its own part of the gradients
  int workers;
  Index most_pictures, most_rows;

 private:
  Index B, T, parts_;
};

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
  Rows rows(Index count, Index width) {
    return {take<float>(count * (width + kPadding)), width + kPadding};
  }

  Index bytes = 0;

 private:
  char* workspace_;
};

template <class Scratch> Index scratch_bytes(const Sizes& sizes, const Tiling& tiling) {
  Arena arena;
  Scratch(sizes, tiling, arena);
  return arena.bytes;
}

template <class Scratch>
Scratch scratch_of(Index owner, const Sizes& sizes, const Tiling& tiling, char* workspace) {
  Arena arena(workspace + owner * scratch_bytes<Scratch>(sizes, tiling));
  return Scratch(sizes, tiling, arena);
}

template <class Body> void in_parallel(Index tasks, int threads, const Body& body) {
  const Job call = [](const void* state, Index task, int worker) {
    (*static_cast<const Body*>(state))(task, worker);
  };
  run_tasks(tasks, threads, call, &body);
}

}  // namespace capsroute::CAPSROUTE_ISA
