// What the D / 32 warps of a block do together, for its one or two tiles: products and reductions.
#pragma once

#include <type_traits>

#include "statistics.h"

#define CAPSROUTE_EACH_TILE(p) CAPSROUTE_UNROLL() for (int p = 0; p < kTilesOf<plan>; p++)

namespace capsroute::gpu {

template <Plan plan> constexpr int kTilesOf = plan == Plan::kPaired ? 2 : 1;
template <Plan plan> constexpr bool kIsResident = plan != Plan::kStreamed;
// kStreamed hides latency with 512 threads on a multiprocessor, the others with more loads in flight.
template <Plan plan> constexpr int kRegistersOf = kIsResident<plan> ? 256 : 128;

// A single tile ignores p, which lets nvcc dissolve the array before it unrolls any loop.
template <class T, Plan plan> struct PerTile {
  T x[kTilesOf<plan>];
  CAPSROUTE_DEVICE T& operator[](int p) { return x[kTilesOf<plan> > 1 ? p : 0]; }
  CAPSROUTE_DEVICE const T& operator[](int p) const { return x[kTilesOf<plan> > 1 ? p : 0]; }
};

// The resident slabs follow it.
template <int D, Plan plan> struct Shared {
  Operand<D> operand[2][kTilesOf<plan>];
  alignas(16) float partial[2][kTilesOf<plan>][kRows][D / kColumns];
};

template <class Real, int D, Plan plan> class Block {
 public:
  // Counting in 32 bits spares the resident plans their spills.
  using MyTile = Tile<Real, D, std::conditional_t<kIsResident<plan>, unsigned, Index>>;
  using Patches = PerTile<Patch, plan>;
  using Rows = PerTile<PerRow, plan>;

  // Shared memory has room for `slabs` slabs of capsules.
  CAPSROUTE_DEVICE Block(const Problem& problem, int slabs)
      : problem(problem), shared(shared_memory()), tiles(my_tiles(problem)) {
    if constexpr (kIsResident<plan>) share_out(slabs);
  }

  // ---- Global memory.

  CAPSROUTE_DEVICE Patches load_vectors(const Bits* array, int slot) const {
    Patches x;
    CAPSROUTE_EACH_TILE(p)
      x[p] = kIsResident<plan> ? tiles[p].load_rows_at_once(array, slot) : tiles[p].load_vectors(array, slot);
    return x;
  }

  template <class T> CAPSROUTE_DEVICE void store_vectors(T* array, int slot, const Patches& x) const {
    CAPSROUTE_EACH_TILE(p) tiles[p].store_vectors(array, slot, x[p]);
  }

  // Of one matrix for each j. Both tiles have the same j.
  CAPSROUTE_DEVICE const Bits* of_my_output(const Bits* matrices) const { return matrices + tiles[0].j * D * D; }

  // This warp's slab in some run of D capsules.
  CAPSROUTE_DEVICE Slab my_capsules(int p, Index first) const {
    if (kIsResident<plan> && first < D) return capsules_from(problem, tiles[p].sample, first, first_present[p]);
    return capsules_from(problem, tiles[p].sample, first);
  }

  // ---- Resident capsules.

  CAPSROUTE_DEVICE void start_copying_capsules() const {
    if constexpr (kIsResident<plan>) {
      CAPSROUTE_EACH_TILE(p) {
        if (p > 0 && !has_two_samples()) break;
        CAPSROUTE_UNROLL(1)
        for (int first = warp() * kColumns; first < resident[p].rows; first += D)
          resident[p].from(first).start_copy(my_capsules(p, first));
      }
    }
  }

  CAPSROUTE_DEVICE void wait_for_capsules() const {
    if constexpr (kIsResident<plan>) wait_for_copies(), barrier();
  }

  // kStreamed leaves this to measure_capsules.
  CAPSROUTE_DEVICE void measure_samples() const {
    if constexpr (kIsResident<plan>) {
      if (!problem.tape.statistics) return;
      CAPSROUTE_UNROLL(1) for (int p = 0; p <= has_two_samples(); p++) {
        const Resident<D> mine{p ? resident[kLast].offset : resident[0].offset,
                               p ? resident[kLast].rows : resident[0].rows};
        measure_sample<Real, D>(problem, tiles[0].sample + p, mine);
      }
      barrier();
    }
  }

  // ---- Products. Each tile has two operands in shared memory, to which each warp gives 32 columns.

  CAPSROUTE_DEVICE void put(int operand, int p, const Patch& x) const {
    shared.operand[operand][p].template put<Real>(x);
  }
  CAPSROUTE_DEVICE void put(int operand, const Patches& x) const {
    CAPSROUTE_EACH_TILE(p) put(operand, p, x[p]);
  }

  // Makes x the first operand, once every warp is done with the last one.
  CAPSROUTE_DEVICE void publish(const Patches& x) const {
    barrier();
    put(0, x);
    barrier();
  }

  // The first operand times W^T, for a D x D matrix W.
  CAPSROUTE_DEVICE Patches times_transposed(const Bits* W) const {
    Patches c{};
    add_dot_products<Real, D, kDepth>(c.x, of_each_tile(0), Slab{W + warp() * kColumns * D, D, kAllRows});
    return c;
  }

  // `sum` plus an operand times W.
  CAPSROUTE_DEVICE Patches add_times(Patches sum, int operand, const Bits* W) const {
    const auto rows_from = [=](int k) { return Slab{W + k * D, D, kAllRows}; };
    add_weighted_rows<Real, kDepth>(sum.x, of_each_tile(operand), 0, D, rows_from);
    return sum;
  }

  // c += tile p's operands times U^T, where U is my_capsules(p, first).
  template <int count> CAPSROUTE_DEVICE void add_scores(int p, Patch (&c)[count], const Slab& U, Index first) const {
    if constexpr (kIsResident<plan>) {
      if (first < resident[p].rows)
        return add_dot_products<Real, D, 2>(c, operands_of(p), resident[p].from(int(first)));
    }
    add_dot_products<Real, D, kCapsuleDepth>(c, operands_of(p), U);
  }

  // c += tile p's operands times the run of D capsules from `run` on.
  template <int count> CAPSROUTE_DEVICE void add_weighted_capsules(int p, Patch (&c)[count], Index run) const {
    const auto within_run = [=](Index end) { return int(end - run < D ? end - run : D); };
    int done = 0;
    if constexpr (kIsResident<plan>) {
      if (run < resident[p].rows) done = within_run(resident[p].rows);
      add_weighted_rows<Real, 1>(c, operands_of(p), 0, done, [&](int k) { return resident[p].from(int(run) + k); });
    }
    const auto rows_from = [&](int k) { return capsules_from(problem, tiles[p].sample, run + k); };
    add_weighted_rows<Real, 2>(c, operands_of(p), done, within_run(problem.sizes.N), rows_from);
  }

  // ---- Reductions.

  // Combines every lane's number for each row, in a fixed order. It holds a barrier.
  template <class Combine> CAPSROUTE_DEVICE Rows reduce(Rows x, Combine combine) {
    turn ^= 1;  // A slow warp may still be reading the other buffer.
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH_ROW(h) {
        x[p][h] = combine(x[p][h], shuffle_xor(x[p][h], 1));
        x[p][h] = combine(x[p][h], shuffle_xor(x[p][h], 2));
        if (my_column() == 0) shared.partial[turn][p][my_row(h)][warp()] = x[p][h];
      }
    barrier();
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH_ROW(h) {
        x[p][h] = shared.partial[turn][p][my_row(h)][0];
        CAPSROUTE_UNROLL()
        for (int w = 1; w < kWarps; w++) x[p][h] = combine(x[p][h], shared.partial[turn][p][my_row(h)][w]);
      }
    return x;
  }

  CAPSROUTE_DEVICE Rows sum(Rows x) {
    return reduce(x, [](float a, float b) { return a + b; });
  }
  CAPSROUTE_DEVICE Rows max(Rows x) {
    return reduce(x, [](float a, float b) { return fmaxf(a, b); });
  }

  CAPSROUTE_DEVICE Rows dot(const Patches& a, const Patches& b) {
    Rows acc{};
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH(h, e) acc[p][h] += a[p][h][e] * b[p][h][e];
    return sum(acc);
  }

  // Subtracts each row's mean from its features. The padding is 0 before and after.
  CAPSROUTE_DEVICE void centre(Patches& x) {
    Rows acc{};
    CAPSROUTE_EACH_TILE(p)
      CAPSROUTE_EACH(h, e) acc[p][h] += x[p][h][e];
    acc = sum(acc);
    const int features = int(problem.sizes.features);
    CAPSROUTE_EACH_TILE(p) {
      const PerRow mean{{acc[p][0] / features, acc[p][1] / features}};
      CAPSROUTE_EACH(h, e) x[p][h][e] = feature(e) < features ? x[p][h][e] - mean[h] : 0;
    }
  }

  const Problem& problem;
  Shared<D, plan>& shared;
  const PerTile<MyTile, plan> tiles;

 private:
  static constexpr int kWarps = D / kColumns, kLast = kTilesOf<plan> - 1;
  // How many steps of 32 terms have their loads from global memory in flight together.
  static constexpr int kDepth = kIsResident<plan> ? kWarps : 2;
  static constexpr int kCapsuleDepth = kIsResident<plan> ? 4 : 2;

  static CAPSROUTE_DEVICE Shared<D, plan>& shared_memory() {
    if constexpr (kIsResident<plan>) {
      return *static_cast<Shared<D, plan>*>(dynamic_shared_memory());
    } else {
      using Static = Shared<D, plan>;
      CAPSROUTE_SHARED(Static, memory);
      return memory;
    }
  }

  static CAPSROUTE_DEVICE PerTile<MyTile, plan> my_tiles(const Problem& problem) {
    const unsigned J = unsigned(problem.sizes.J), block = unsigned(block_index()), index = block / J * kTilesOf<plan>;
    const MyTile first(problem, index, block % J);
    if constexpr (plan == Plan::kPaired) {
      // An odd tile out is paired with an empty copy of itself.
      const bool is_odd_one = index + 1 == problem.sizes.B * tiles_per_sample(problem.sizes);
      MyTile second(problem, index + !is_odd_one, first.j);
      if (is_odd_one) second.tokens = 0;
      return {{first, second}};
    } else {
      return {{first}};
    }
  }

  CAPSROUTE_DEVICE bool has_two_samples() const { return tiles[kLast].sample != tiles[0].sample; }

  // Two samples get half of the slabs each, and two tiles of one sample share them all.
  CAPSROUTE_DEVICE void share_out(int slabs) {
    const auto rows_in = [&](int count) {
      const Index all = padded_scores(problem.sizes);
      return int(count * kColumns < all ? count * kColumns : all);
    };
    const bool is_split = has_two_samples();
    const Resident<D> first{sizeof shared / sizeof(Bits), rows_in(is_split ? slabs - slabs / 2 : slabs)};
    CAPSROUTE_EACH_TILE(p) {
      resident[p] = p > 0 && is_split ? Resident<D>{first.offset + first.rows * D, rows_in(slabs / 2)} : first;
      first_present[p] = capsules_from(problem, tiles[p].sample, warp() * kColumns).present;
    }
  }

  // These must not capture `this`: nvcc then shares less address arithmetic, and kStreamed spills more.
  CAPSROUTE_DEVICE auto of_each_tile(int operand) const {
    return [a = shared.operand[operand]](int p) -> const Operand<D>& { return a[p]; };
  }
  CAPSROUTE_DEVICE auto operands_of(int p) const {
    return [a = shared.operand, p](int operand) -> const Operand<D>& { return a[operand][p]; };
  }

  PerTile<Resident<D>, plan> resident;
  PerTile<unsigned, plan> first_present;  // of this warp's slab in the first run, to spare loads of the mask
  int turn = 0;
};

}  // namespace capsroute::gpu
