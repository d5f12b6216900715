// The products with the weights. For many rows, each matrix is packed once for the whole call.
#pragma once

#include "../unpadded.h"
#include "tiling.h"

namespace capsroute::CAPSROUTE_ISA::context {

// A stack of matrices [height, width], to multiply rows by from the right: as W, or as W^T.
class Weight : public UnpaddedStack {
 public:
  Weight() = default;
  Weight(const void* stack, Index count, Index height, Index width, bool is_transposed, const Dimensions& sizes,
         const Tiling& tiling, Arena& arena)
      : UnpaddedStack(stack, sizes.has_bfloat16_weights, count, height, width, arena),
        terms(round_up(is_transposed ? width : height, kPairsTerms ? kPadding : 1)),
        columns(round_up(is_transposed ? height : width, kPadding)), is_transposed(is_transposed),
        splits(tiling.splits),
        packed(tiling.packs_weights ? arena.take<float>(count * lanes_for(terms) * columns) : nullptr) {}

  Index panels() const { return packed ? count * ceil_div(columns, kPanelWidth) : 0; }

  void pack_panel(Index panel) const {
    const Index j = panel % count, begin = panel / count * kPanelWidth, end = min(columns, begin + kPanelWidth);
    const Index lanes = lanes_for(terms);
    with_matrix(j, [&](auto W) {
      for_panels<kPanelVectors>(begin, end, [&](Index column, auto vectors) {
        constexpr Index kWidth = vectors.kValue * kLanes;
        float* to = packed + (j * columns + column) * lanes;
        for (Index c = 0; c < kWidth; c += kLanes) {
          for (Index k = 0; k < lanes && !is_transposed; k++)
            store(to + k * kWidth + c, lane_of([&](Index term) { return load(W(term) + column + c); }, k, terms));
          if (!is_transposed) continue;
          const RowList<ElementOf<decltype(W)>, kLanes> some(W, column + c, kLanes);
          for (Index k = 0; k < lanes; k += kLanes) {
            const Index start = min(k, max<Index>(lanes - kLanes, 0));  // Pairs may end in half a vector.
            Vec block[kLanes];
            for (int i = 0; i < kLanes; i++) block[i] = load_lanes(some.rows[i], start);
            transpose(block);
            for (Index i = 0; i < min<Index>(kLanes, lanes); i++) store(to + (start + i) * kWidth + c, block[i]);
          }
        }
      });
    });
  }

  // c = a W_j or a W_j^T, where a is 0 in its padding. Only the first can be added to c.
  template <class A> void multiply_rows(Index rows, A a, Index j, Rows c, Write write = Write::kReplace) const {
    if (packed) {
      multiply_packed(rows, terms, columns, a, packed + j * columns * lanes_for(terms), c, write);
    } else {
      in_splits(columns, splits, [&](Index first, Index some, Index) {
        with_matrix(j, [&](auto W) {
          if (is_transposed) dot_products(rows, some, terms, a, part_of(W, first, 0), c.from_column(first));
          else multiply(rows, height, some, a, part_of(W, 0, first), c.from_column(first), write);
        });
      });
    }
    for (Index row = 0; row < rows && !is_transposed; row++) clear_padding(c(row), width);
  }

 private:
  template <class Real> Vec load_lanes(const Real* row, Index k) const {
    if constexpr (!kPairsTerms) return load(row + k);
    if (lanes_for(terms) >= kLanes) return pair(load(row + k), load(row + k + lanes_for(terms)));
    float lanes[kLanes];
    pair_row(lanes, row, terms);
    return load(lanes);
  }

  Index terms = 0, columns = 0;
  bool is_transposed = false;
  int splits = 1;
  float* packed = nullptr;
};

// Forward takes rows from the capsules' side to the context's, and backward the other way.
// Unfolded, `gate` is W_v alone, and `gram` is W_j, which z = gamma W_j^T v needs.
struct Weights {
  Weight query, vote, gate, gram;
  const float *query_bias, *gate_bias;

  Weights(const Dimensions& sizes, const Inputs& in, bool is_forward, const Tiling& tiling, Arena& arena) {
    const Index J = sizes.J, Dm = sizes.context_features, Du = sizes.features, Dv = sizes.vote_features;
    const auto padded = [&](const float* bias, Index width) {
      float* copy = arena.take<float>(round_up(width, kPadding));
      if (copy)
        with_numbers(bias, sizes.has_bfloat16_biases, [&](const auto* numbers) { widen(copy, numbers, width); });
      return copy;
    };
    query_bias = padded(in.query_bias, Du);
    gate_bias = padded(in.gate_bias, Dm);
    const Index with_z = sizes.iterations > 1 ? J : 0;
    query = {in.query_weight, 1, Du, Dm, is_forward, sizes, tiling, arena};
    if (sizes.is_folded()) {
      gate = {in.gate_weight, J, Dm, Du, is_forward, sizes, tiling, arena};
      gram = {in.gram_weight, with_z, Du, Du, is_forward, sizes, tiling, arena};
    } else {
      vote = {in.gram_weight, J, Dv, Du, is_forward, sizes, tiling, arena};
      gate = {in.gate_weight, 1, Dm, Dv, is_forward, sizes, tiling, arena};
      gram = {in.gram_weight, with_z, Dv, Du, !is_forward, sizes, tiling, arena};
    }
  }

  void pack(int threads) const {
    const Weight* const all[] = {&query, &vote, &gate, &gram};
    Index panels = 0;
    for (const Weight* weight : all) {
      weight->copy_tail();
      panels += weight->panels();
    }
    if (panels == 0) return;
    in_parallel(panels, threads, [&](Index panel, int) {
      const Weight* const* weight = all;
      while (panel >= (*weight)->panels()) panel -= (*weight++)->panels();
      (*weight)->pack_panel(panel);
    });
  }
};

}  // namespace capsroute::CAPSROUTE_ISA::context
