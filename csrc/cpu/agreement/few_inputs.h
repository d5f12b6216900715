// Routing from given votes, for few inputs and many outputs. It is that of tile.h with a lane for each output.
#pragma once

#include "tile.h"

namespace capsroute::CAPSROUTE_ISA::agreement::few_inputs {

// The optional tensors of sample b.
struct Outputs {
  static constexpr bool kLanesAreOutputs = true;
  const Agreement& x;
  const Index b, J;  // J counts vectors.
  const Vec* const biases;

  IntVec has_input(Index i) const { return IntVec{} - int(!x.mask || x.mask[b * x.I + i]); }
  IntVec has_output(Index j) const {
    IntVec lanes{};
    for (Index k = 0, own = j * kLanes; k < kLanes && own < x.J; k++, own++)
      lanes[k] = !x.output_mask || x.output_mask[b * x.J + own] ? -1 : 0;
    return lanes;
  }
  Vec bias(Index k) const { return biases[k]; }

  void read_weights(Vec* to) const {
    for (Index i = 0; i < x.I; i++) to[i] = splat(x.input_weights[b * x.I + i]);
  }
  void read_logits(Vec* to) const {
    with_numbers(x.logits, x.has_bfloat16_logits, [&](const auto* all) {
      for (Index i = 0; i < x.I; i++)
        for (Index j = 0; j < x.J; j += kLanes) *to++ = load_some(all + b * x.logit_stride + i * x.J + j, x.J - j);
    });
  }
  void write_d_weights(const Vec* from) const {
    for (Index i = 0; i < x.I; i++) x.d_input_weights[b * x.I + i] = sum_lanes(from[i]);
  }
  void write_d_logits(const Vec* from) const {
    with_numbers(x.d_logits, x.has_bfloat16_logits, [&](auto* all) {
      for (Index i = 0; i < x.I; i++)
        convert(all + (b * x.I + i) * x.J, reinterpret_cast<const float*>(from + i * J), x.J);
    });
  }
};

class Sample {
 public:
  Sample(const Agreement& x, Arena& arena)
      : x(x), size(ceil_div(x.J, kLanes) * x.D), tile(x, arena),
        votes(arena.take<Vec>(x.I * (x.shares_votes ? x.D : size))), result(arena.take<Vec>(size)),
        biases(arena.take<Vec>(x.bias ? size : 0)) {}

  void run(Index b) {
    const Index each = x.J * x.D;
    with_numbers(x.inputs, x.has_bfloat16_inputs, [&](const auto* all) {
      for (Index i = 0; i < x.I; i++) {
        const auto* const own = all + b * x.sample_stride + i * x.input_stride;
        if (!x.shares_votes) read(votes + i * size, own, x.output_stride);
        for (Index d = 0; d < x.D && x.shares_votes; d++) votes[i * x.D + d] = splat(to_float(own[d]));
      }
    });
    if (x.d_out) with_numbers(x.d_out, x.has_bfloat16_result, [&](auto* all) { read(result, all + b * each, x.D); });
    if (x.bias) read(biases, x.bias, x.D);
    clear(tile.d_bias, x.d_bias ? size : 0);
    tile.run({x, b, size / x.D, biases}, votes, result);
    if (x.d_bias) write(x.d_bias + b * each, tile.d_bias);
    if (!x.d_out) return with_numbers(x.out, x.has_bfloat16_result, [&](auto* all) { write(all + b * each, result); });
    with_numbers(x.d_inputs, x.has_bfloat16_inputs, [&](auto* all) {
      for (Index i = 0; i < x.I && !x.shares_votes; i++) write(all + (b * x.I + i) * each, votes + i * size);
      for (Index k = 0; k < x.I * x.D && x.shares_votes; k++) store_one(all + b * x.I * x.D + k, sum_lanes(votes[k]));
    });
  }

 private:
  // From [J, D] to D vectors for each kLanes outputs.
  template <class Real> void read(Vec* to, const Real* from, Index stride) const {
    for (Index j = 0; j < x.J; j += kLanes, to += x.D, from += kLanes * stride)
      read_transposed({reinterpret_cast<float*>(to), kLanes}, x.D, 0, kLanes, x.J - j,
                      [=](Index lane) { return from + lane * stride; });
  }

  template <class Real> void write(Real* to, Vec* from) const {
    for (Index j = 0, D = x.D; j < x.J; j += kLanes, from += D, to += kLanes * D)
      write_transposed([=](Index lane) { return to + lane * D; }, {reinterpret_cast<float*>(from), kLanes}, D, 0,
                       min<Index>(kLanes, x.J - j));
  }

  const Agreement& x;
  const Index size;  // the vectors of a [J, D]
  Tile<Outputs> tile;
  Vec *const votes, *const result, *const biases;
};

inline Index sample_bytes(const Agreement& x) {
  Arena arena;
  Sample(x, arena);
  return arena.bytes;
}

inline Index workspace(const Agreement& x) { return min<Index>(x.threads, x.B) * sample_bytes(x); }

inline void run(const Agreement& x) {
  const Index bytes = sample_bytes(x);
  in_parallel(x.B, x.threads, [&](Index b, int worker) {
    Arena arena(x.workspace + worker * bytes);
    Sample(x, arena).run(b);
  });
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::few_inputs
