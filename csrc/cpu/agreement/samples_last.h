// One iteration from equal couplings c, over votes [I, J, D, B]. A vector's lanes are samples.
//     s_j = c sum_i vote_ij + bias_j        v_j = squash(s_j)
// The result, the tape, d_out and the one gradient that all inputs have are [J, D, B], so nothing is transposed.
#pragma once

#include "squash.h"
#include "sums.h"

namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration::samples_last {

// From more inputs, the votes are read faster as whole matrices than a tile at a time.
constexpr Index kFewInputs = 4;

struct Scratch {
  static constexpr Index kFloats = 16 * kWidestRow, kMostSamples = 2048;
  float s[kFloats + kLanes], d_v[kFloats + kLanes], narrow[kLanes * kWidestRow];
  float factors[kMostSamples], slopes[kMostSamples];
};

// [D, n]: output j of n samples. The scratch has it without gaps.
struct Tile {
  Index j, first, n;
};

class Layer {
 public:
  Layer(const Agreement& x, Arena& arena)
      : x(x), c(1.f / float(x.softmax_over_outputs ? x.J : x.I)), size(x.J * x.D * x.B),
        adds_by_tile(!x.sums && 0 < x.I && x.I <= kFewInputs) {
    s = x.sums ? x.sums : (x.has_bfloat16_result || x.is_float16) && !adds_by_tile ? arena.take<float>(size) : x.out;
    d_s = arena.take<float>(x.d_bias ? size : 0);
  }

  void forward() const {
    const Array votes{
        const_cast<float*>(x.inputs), x.has_bfloat16_inputs, {1, x.I, size}, {0, x.input_stride, 1}, x.is_float16};
    if (!adds_by_tile) sum_inputs(votes, s, x.threads);
    for_tiles([&](Scratch& own, const Tile& tile) {
      read_sums(own, tile);
      with_numbers(x.out, x.has_bfloat16_result, x.is_float16, [&](auto* out) { squash(own, tile, out); });
    });
  }

  void backward() const {
    for_tiles([&](Scratch& own, const Tile& tile) {
      read_sums(own, tile);
      with_numbers(x.d_inputs, x.has_bfloat16_inputs, x.is_float16,
                   [&](auto* d_vote) { squash_backward(own, tile, d_vote); });
    });
    if (x.d_bias) sum_inputs({d_s, false, {x.J * x.D, x.B, 1}, {x.B, 1, 1}}, x.d_bias, x.threads);
  }

 private:
  template <class Body> void for_tiles(Body body) const {
    const Index most = min(Scratch::kMostSamples, Scratch::kFloats / x.D / kLanes * kLanes);
    const Index parts = ceil_div(x.B, most), n = min(x.B, round_up(ceil_div(x.B, parts), kLanes));
    const Index each = ceil_div(kNumbersForATask, (x.D + 2) * round_up(n, kLanes)), tiles = x.J * parts;
    in_parallel(ceil_div(tiles, each), x.threads, [&](Index task, int) {
      for (Index k = task * each; k < min(tiles, (task + 1) * each); k++) {
        const Index first = k % parts * n;
        if (first < x.B) body(of_this_thread<Scratch>(), Tile{k / parts, first, min(n, x.B - first)});
      }
    });
  }

  // Calls body(place in the scratch, place in [J, D, B], length) for each run of numbers that lie side by side.
  template <class Body> void for_runs(const Tile& tile, Body body) const {
    const Index rows = tile.n == x.B ? x.D : 1;
    for (Index d = 0; d < x.D; d += rows) body(d * tile.n, (tile.j * x.D + d) * x.B + tile.first, rows * tile.n);
  }

  // What the tape has is not yet multiplied by c.
  void read_sums(Scratch& own, const Tile& tile) const {
    with_numbers(x.inputs, x.has_bfloat16_inputs, x.is_float16, [&](auto* votes) {
      for_runs(tile, [&](Index k, Index at, Index length) {
        if (adds_by_tile) add_few(own.s + k, votes + at, length);
        else convert(own.s + k, s + at, length, c);
      });
    });
    for (Index d = 0; d < x.D && x.bias; d++)
      for (Index b = 0; b < tile.n; b++) own.s[d * tile.n + b] += x.bias[tile.j * x.D + d];
  }

  template <class Real> void add_few(float* to, const Real* votes, Index length) const {
    with_constant<kFewInputs>(x.I, [&, stride = x.input_stride, c = c](auto inputs) {
      const auto add = [&](Index k, auto read) {
        Vec sum = read(votes + k);
        CAPSROUTE_UNROLL for (int i = 1; i < inputs.kValue; i++) sum += read(votes + i * stride + k);
        store(to + k, c * sum);
      };
      const auto whole = [](const Real* from) { return load(from); };
      for (Index k = 0; k < length - kLanes; k += kLanes) add(k, whole);
      if (length >= kLanes) add(length - kLanes, whole);
      else add(0, [&](const Real* from) { return load_some(from, length); });
    });
  }

  template <class Real> void squash(Scratch& own, const Tile& tile, Real* out) const {
    for (Index b = 0; b < tile.n; b += kLanes) {
      const Vec squares = dot(own.s + b, own.s + b, tile.n);
      store(own.factors + b, x.squash_output ? squash_factor(squares, x.squash_constant) : splat(1));
    }
    write(own, tile, out, [&](Index k, Index b) { return load(own.factors + b) * load(own.s + k); });
  }

  template <class Real> void squash_backward(Scratch& own, const Tile& tile, Real* d_vote) const {
    float* const d_v = own.d_v;
    with_numbers(x.d_out, x.has_bfloat16_result, x.is_float16, [&](auto* d_out) {
      for_runs(tile, [&](Index k, Index at, Index length) { convert(d_v + k, d_out + at, length); });
    });
    for (Index b = 0; b < tile.n && x.squash_output; b += kLanes) {
      const Vec squares = dot(own.s + b, own.s + b, tile.n);
      store(own.factors + b, squash_factor(squares, x.squash_constant));
      store(own.slopes + b, squash_slope(squares, dot(own.s + b, d_v + b, tile.n), x.squash_constant));
    }
    const auto of_s = [&, squashes = x.squash_output](Index k, Index b) {
      return squashes ? load(own.factors + b) * load(d_v + k) + load(own.slopes + b) * load(own.s + k) : load(d_v + k);
    };
    write(own, tile, d_vote, [&, c = c](Index k, Index b) { return c * of_s(k, b); });
    if (x.d_bias) write(own, tile, d_s, of_s);
  }

  // Over the D rows of a tile.
  Vec dot(const float* y, const float* z, Index n) const {
    Vec even{}, odd = x.D % 2 ? load(y + (x.D - 1) * n) * load(z + (x.D - 1) * n) : Vec{};
    for (Index k = n, end = x.D * n; k < end; k += 2 * n) {
      even += load(y + k - n) * load(z + k - n);
      odd += load(y + k) * load(z + k);
    }
    return even + odd;
  }

  // Of value(place in the scratch, sample). A row's last vector may overlap the one before it.
  template <class Real, class Value> void write(Scratch& own, const Tile& tile, Real* to, Value value) const {
    const Index n = tile.n, B = x.B, D = x.D;
    if (n < kLanes) {  // What a row's vector writes past its end, the next row replaces.
      for (Index d = 0; d < D; d++) store(own.narrow + d * n, value(d * n, 0));
      return for_runs(tile, [&](Index k, Index at, Index length) { convert(to + at, own.narrow + k, length); });
    }
    to += tile.j * D * B + tile.first;
    for (Index d = 0; d < D; d++, to += B) {
      for (Index b = 0; b < n - kLanes; b += kLanes) store(to + b, value(d * n + b, b));
      store(to + n - kLanes, value(d * n + n - kLanes, n - kLanes));
    }
  }

  const Agreement& x;
  const float c;
  const Index size;
  const bool adds_by_tile;
  float *s, *d_s;
};

}  // namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration::samples_last
