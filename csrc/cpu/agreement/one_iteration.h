// One iteration from equal couplings c, which routes nothing:
//     p = sum_i u_i        s_j = c W_j p + bias_j        v_j = squash(s_j)
// Given votes have no W, and a matrix for each pair makes s without p. The tape has s and p.
// Unless each has its own matrix, all inputs have one gradient, which is written once for each sample.
#pragma once

#include "squash.h"
#include "sums.h"

namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration {

struct Scratch {
  static constexpr Index kFloats = kLanes * (kWidestRow + 2), kMostRows = 256;
  float s[kFloats], d_v[kFloats], result[kFloats], factors[kMostRows], slopes[kMostRows];
};

// Calls body(D) for D > 1, as a constant if the rows are so narrow that the compiler should put several in a vector.
template <class Body> CAPSROUTE_INLINE void with_width(Index D, Body body) {
  D > 4 ? body(D) : with_constant<3>(D - 1, [&](auto less) { body(Width<less.kValue + 1>{}); });
}

// to[row] = x[row] . y[row], for dense rows. What follows a row may be NaN.
inline void dot_rows(float* to, const float* x, const float* y, Index rows, Index D) {
  const Index last = (D - 1) / kLanes * kLanes;
  const IntVec is_own = lane_numbers() < int(D - last);
  for (Index row = 0; row < rows; row += 4, x += 4 * D, y += 4 * D) {
    Vec sums[4];
    CAPSROUTE_UNROLL for (int n = 0; n < 4; n++) {
      sums[n] = Vec(IntVec(load(x + n * D + last) * load(y + n * D + last)) & is_own);
    }
    for (Index d = 0; d < last; d += kLanes) {
      CAPSROUTE_UNROLL for (int n = 0; n < 4; n++) sums[n] += load(x + n * D + d) * load(y + n * D + d);
    }
    store_quad(to + row, sum_lanes(sums));
  }
}

template <Index D>
void dot_rows(float* __restrict to, const float* __restrict x, const float* __restrict y, Index rows, Width<D>) {
  for (Index row = 0; row < rows; row++) {
    float sum = 0;
    CAPSROUTE_UNROLL for (Index d = 0; d < D; d++) sum += x[row * D + d] * y[row * D + d];
    to[row] = sum;
  }
}

// Dense rows. What a row's last vector writes past its end, the next row replaces.
template <bool is_backward> void squash_rows(Scratch& own, Index rows, Index width, float k) {
  if (width == 1) {  // |s| needs no square root.
    for (Index row = 0; row < rows; row += kLanes) {
      const Vec s = load(own.s + row), inverse = 1 / (k + s * s), factor = max(s, -s) * inverse;
      store(own.result + row, is_backward ? 2 * k * inverse * factor * load(own.d_v + row) : factor * s);
    }
    return;
  }
  with_width(width, [&](auto D) {
    dot_rows(own.factors, own.s, own.s, rows, D);
    if (is_backward) dot_rows(own.slopes, own.s, own.d_v, rows, D);
    for (Index row = 0; row < rows; row += kLanes) {
      const Vec squares = load(own.factors + row);
      store(own.factors + row, squash_factor(squares, k));
      if (is_backward) store(own.slopes + row, squash_slope(squares, load(own.slopes + row), k));
    }
    for (Index row = 0; row < rows; row++) {
      const float factor = own.factors[row], slope = own.slopes[row];
      const auto of = [&](auto s, auto d_v) { return is_backward ? factor * d_v + slope * s : factor * s; };
      if constexpr (std::is_same_v<decltype(D), Index>) {
        for (Index n = row * D; n < (row + 1) * D; n += kLanes)
          store(own.result + n, of(load(own.s + n), load(own.d_v + n)));
      } else {
        for (Index d = 0, width = D; d < width; d++)
          own.result[row * D + d] = of(own.s[row * D + d], own.d_v[row * D + d]);
      }
    }
  });
}

class Layer {
 public:
  Layer(const Agreement& x, Arena& arena)
      : x(x), width(x.J * x.D), I(x.has_pairs ? x.I : 1), c(1.f / float(x.softmax_over_outputs ? x.J : x.I)) {
    const bool pools = x.weight && !x.has_pairs;
    s = x.sums ? x.sums : x.has_bfloat16_result || x.is_float16 ? arena.take<float>(x.B * width) : x.out;
    p = x.sums || !pools ? x.pooled : arena.take<float>(x.B * x.K);
    spare = arena.take<float>(x.d_out && (x.weight || x.d_bias) ? x.B * width : 0);
  }

  // Where the weights are small, a thread takes its samples through all three steps, so that no other needs them.
  void forward() const {
    const Index weights = I * width * x.K, each = x.I * x.K + 4 * width;
    if (!x.weight || x.B < 16 * x.threads || weights > 32 << 10) return forward(0, x.B, x.threads);
    if (x.B * (each + weights / 8) < 4 * kNumbersForATask) return forward(0, x.B, 1);
    const Index runs = round_up(ceil_div(x.B, max<Index>(192, 4 * kNumbersForATask / each)), x.threads);
    in_parallel(runs, x.threads, [&](Index run, int) { forward(run * x.B / runs, (run + 1) * x.B / runs, 1); });
  }

  void backward() const {
    for_rows(0, x.B, x.threads, [&](Index first, Index count) { squash_backward(first, count); });
    if (x.d_bias) {
      sum_inputs({spare, false, {1, x.B, width}, {0, width, 1}}, x.d_bias, x.threads);
      for (Index k = 0; k < width; k++) x.d_bias[k] /= c;
    }
    if (!x.weight) return;
    Array d_inputs = capsules();
    d_inputs.numbers = x.d_inputs;
    d_inputs.is_bfloat16 = x.has_bfloat16_inputs;
    x.products->linear_gradient(sums(spare), weights(x.weight), d_inputs, false, x.threads);
    x.products->linear_gradient(sums(spare), capsules(), weights(x.d_weight), true, x.threads);
  }

 private:
  void forward(Index begin, Index end, int threads) const {
    const Index K = x.weight ? x.K : width;
    const Array inputs{const_cast<float*>(x.inputs),
                       x.has_bfloat16_inputs,
                       {x.B, x.I, K},
                       {x.sample_stride, x.input_stride, 1},
                       x.is_float16};
    const auto own = [&](const Array& all) { return rows_of(all, begin, end - begin); };
    if (!x.has_pairs) sum_inputs(own(inputs), (x.weight ? p : s) + begin * K, threads);
    if (x.weight) x.products->linear(own(capsules()), weights(x.weight), own(sums(s)), threads);
    for_rows(begin, end, threads, [&](Index first, Index count) { squash(first, count); });
  }

  Array capsules() const {
    return {x.has_pairs ? const_cast<float*>(x.inputs) : p,
            x.has_pairs && x.has_bfloat16_inputs,
            {x.B, I, x.K},
            {I * x.K, x.K, 1}};
  }
  Array weights(const float* W) const {
    return {const_cast<float*>(W), x.has_bfloat16_weight, {width, I, x.K}, {x.K, width * x.K, 1}};
  }
  Array sums(float* y) const { return {y, false, {x.B, I, width}, {width, 0, 1}}; }

  // Calls body(first, count) for as many rows (sample, j) of those samples as the scratch holds.
  template <class Body> void for_rows(Index begin, Index end, int threads, Body body) const {
    const Index start = begin * x.J, rows = (end - begin) * x.J, each = round_up(kNumbersForATask / (x.D + 2), kLanes);
    const Index step = min(round_up(kWidestRow / x.D, kLanes), Scratch::kMostRows);
    in_parallel(ceil_div(rows, each), threads, [&](Index task, int) {
      for (Index first = task * each, last = min(rows, first + each); first < last; first += step)
        body(start + first, min(step, last - first));
    });
  }

  // What the tape has is not yet multiplied by c.
  Scratch& read_sums(Index first, Index count) const {
    Scratch& own = of_this_thread<Scratch>();
    convert(own.s, s + first * x.D, count * x.D, c);
    for (Index row = 0; row < count && x.bias; row++)
      for (Index d = 0, j = (first + row) % x.J; d < x.D; d++) own.s[row * x.D + d] += x.bias[j * x.D + d];
    return own;
  }

  void squash(Index first, Index count) const {
    Scratch& own = read_sums(first, count);
    if (x.squash_output) squash_rows<false>(own, count, x.D, x.squash_constant);
    with_numbers(x.out, x.has_bfloat16_result, x.is_float16,
                 [&](auto* out) { convert(out + first * x.D, x.squash_output ? own.result : own.s, count * x.D); });
  }

  // It leaves c d_s.
  void squash_backward(Index first, Index count) const {
    Scratch& own = read_sums(first, count);
    const Index start = first * x.D, size = count * x.D;
    with_numbers(x.d_out, x.has_bfloat16_result, x.is_float16,
                 [&](auto* d_out) { convert(own.d_v, d_out + start, size); });
    if (x.squash_output) squash_rows<true>(own, count, x.D, x.squash_constant);
    const float* d_s = x.squash_output ? own.result : own.d_v;
    if (x.weight || x.d_bias) convert(spare + start, d_s, size, c);
    if (!x.weight)
      with_numbers(x.d_inputs, x.has_bfloat16_inputs, x.is_float16,
                   [&](auto* to) { convert(to + start, d_s, size, c); });
  }

  const Agreement& x;
  const Index width, I;
  const float c;
  float *s, *p, *spare;
};

// These also take the Layer of samples_last.h.
template <class AnyLayer> Index workspace(const Agreement& x) {
  Arena arena;
  AnyLayer(x, arena);
  return arena.bytes;
}

template <class AnyLayer> void run(const Agreement& x) {
  Arena arena(x.workspace);
  const AnyLayer layer(x, arena);
  x.d_out ? layer.backward() : layer.forward();
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::one_iteration
