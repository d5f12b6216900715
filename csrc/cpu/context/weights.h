// The products with the weights. For many rows, each matrix is packed once for the whole call.
#pragma once

#include "tiling.h"

namespace capsroute::CAPSROUTE_ISA::context {

// A stack of matrices [height, width], to multiply rows by from the right: as W, or as W^T.
class Weight {
 public:
  Weight() = default;
  Weight(const float* stack, Index count, Index height, Index width, bool is_transposed, const Tiling& tiling,
         Arena& arena)
      : stack(stack), count(count), terms(is_transposed ? width : height), columns(is_transposed ? height : width),
        is_transposed(is_transposed), splits(tiling.splits),
        packed(tiling.packs_weights ? arena.take<float>(count * lanes_for(terms) * columns) : nullptr) {}

  Index panels() const { return packed ? count * ceil_div(columns, kPanelWidth) : 0; }

  void pack_panel(Index panel) const {
    const Index j = panel % count, begin = panel / count * kPanelWidth, end = min(columns, begin + kPanelWidth);
    const Index lanes = lanes_for(terms);
    const ConstRows W = matrix(j);
    for_panels<kPanelVectors>(begin, end, [&](Index column, auto vectors) {
      constexpr Index kWidth = vectors.kValue * kLanes;
      float* to = packed + (j * columns + column) * lanes;
      for (Index c = 0; c < kWidth; c += kLanes) {
        for (Index k = 0; k < lanes && !is_transposed; k++)
          store(to + k * kWidth + c, lane_of([&](Index term) { return load(W(term) + column + c); }, k, terms));
        for (Index k = 0; k < lanes && is_transposed; k += kLanes) {
          const Index start = min(k, max<Index>(lanes - kLanes, 0));  // Pairs may end in half a vector.
          Vec block[kLanes];
          for (int i = 0; i < kLanes; i++) block[i] = load_lanes(W(column + c + i), start);
          transpose(block);
          for (Index i = 0; i < min<Index>(kLanes, lanes); i++) store(to + (start + i) * kWidth + c, block[i]);
        }
      }
    });
  }

  // c = a W_j or a W_j^T. Only the first can be added to c.
  template <class A> void multiply_rows(Index rows, A a, Index j, Rows c, Write write = Write::kReplace) const {
    if (packed) return multiply_packed(rows, terms, columns, a, packed + j * columns * lanes_for(terms), c, write);
    in_splits(columns, splits, [&](Index first, Index some, Index) {
      if (is_transposed) dot_products(rows, some, terms, a, matrix(j).every(first), c.from_column(first));
      else multiply(rows, terms, some, a, matrix(j).from_column(first), c.from_column(first), write);
    });
  }

 private:
  ConstRows matrix(Index j) const { return {stack + j * terms * columns, is_transposed ? terms : columns}; }

  Vec load_lanes(const float* row, Index k) const {
    if constexpr (!kPairsTerms) return load(row + k);
    if (lanes_for(terms) >= kLanes) return pair(load(row + k), load(row + k + lanes_for(terms)));
    float lanes[kLanes];
    pair_row(lanes, row, terms);
    return load(lanes);
  }

  const float* stack = nullptr;
  Index count = 0, terms = 0, columns = 0;
  bool is_transposed = false;
  int splits = 1;
  float* packed = nullptr;
};

// Forward takes rows from the capsules' side to the context's, and backward the other way.
// Unfolded, `gate` is W_v alone, and `gram` is W_j, which z = gamma W_j^T v needs.
struct Weights {
  Weight query, vote, gate, gram;

  Weights(const Dimensions& sizes, const Inputs& in, bool is_forward, const Tiling& tiling, Arena& arena) {
    const Index J = sizes.J, Dm = sizes.Dm, Du = sizes.Du, Dv = sizes.Dv;
    query = {in.query_weight, 1, Du, Dm, is_forward, tiling, arena};
    if (sizes.is_folded()) {
      gate = {in.gate_weight, J, Dm, Du, is_forward, tiling, arena};
      gram = {in.gram_weight, J, Du, Du, is_forward, tiling, arena};
    } else {
      vote = {in.vote_weight, J, Dv, Du, is_forward, tiling, arena};
      gate = {in.gate_weight, 1, Dm, Dv, is_forward, tiling, arena};
      gram = {in.vote_weight, J, Dv, Du, !is_forward, tiling, arena};
    }
  }

  void pack(int threads) const {
    const Weight* const all[] = {&query, &vote, &gate, &gram};
    Index panels = 0;
    for (const Weight* weight : all) panels += weight->panels();
    if (panels == 0) return;
    in_parallel(panels, threads, [&](Index panel, int) {
      const Weight* const* weight = all;
      while (panel >= (*weight)->panels()) panel -= (*weight++)->panels();
      (*weight)->pack_panel(panel);
    });
  }
};

inline Index packed_bytes(const Dimensions& sizes, bool is_forward, const Tiling& tiling) {
  Arena arena;
  Weights(sizes, Inputs{}, is_forward, tiling, arena);
  return arena.bytes;
}

}  // namespace capsroute::CAPSROUTE_ISA::context
