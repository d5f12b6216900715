// One sample's couplings in routing by agreement, as J rows over the inputs that are present.
// The logits are never accumulated, since with a_j the sum of the earlier v_j,
//     b_ij = initial_ij + vote_ij . a_j        c_ij = softmax(b)_ij input_weight_i
// Without `accumulate`, a_j is the last v_j alone, and the initial logits count only at first.
// For a cosine, the v_j in a_j are unit vectors, and each product is divided by |vote_ij|.
#pragma once

#include "../parallel.h"
#include "../simd/softmax.h"
#include "../simd/transpose.h"
#include "squash.h"

namespace capsroute::CAPSROUTE_ISA::agreement {

constexpr Index kNarrow = kPadding / 2;  // Up to so many features, lanes go across the inputs.

// The inputs' gradient is a sum of terms, a weight for each (i, j) times a vector for each j:
// (c, d_s) for each iteration that has a gradient, and (d_b, a) for each but the first of those.
struct Terms {
  Index first, last;
  explicit Terms(const Agreement& x) : first(x.detach ? x.iterations - 1 : 0), last(x.iterations - 1) {}
  Index count() const { return 2 * (last - first) + 1; }
  Index of_coupling(Index r) const { return 2 * (r - first); }
  Index of_logit(Index r) const { return 2 * (r - first) - 1; }
  bool has_logit(Index r) const { return r > first; }
};

// The constant of the squash whose result goes into a.
inline float agreeing_constant(const Agreement& x) { return x.cosine ? 0 : x.squash_constant; }

inline bool counts_initial(const Agreement& x, Index r) { return r == 0 || x.accumulate; }

// What iteration r takes of an initial logit. A pair that is absent stays so.
CAPSROUTE_INLINE Vec initial_logit(const Agreement& x, Index r, Vec initial) {
  return counts_initial(x, r) ? initial : initial == -kInfinity ? initial : Vec{};
}

// Brings a_j from one iteration to the next.
inline void advance(const Agreement& x, float* a, const float* s) {
  if (!x.accumulate) fill(a, x.D, 0);
  add_squashed(a, s, x.D, agreeing_constant(x));
}

// Whether the inputs are padded and in float32 as they are.
inline bool are_usable(const Agreement& x) { return !x.has_bfloat16_inputs && x.features == x.K; }

class Couplings {
 public:
  // An input has so many vectors: J votes, or one capsule. Unless it `pads` them, `input` is of no use.
  Couplings(const Agreement& x, Arena& arena, Index vectors_each, int splits = 1, bool pads = true)
      : x(x), splits(splits), copies(pads && !are_usable(x)), each(vectors_each),
        output_stride(copies ? x.K : x.output_stride) {
    copied = arena.take<float>(copies ? x.I * each * x.K : 0);
    // The gradient of votes comes last, and only that of a cosine reads them.
    d_copied = each > 1 && !x.cosine ? copied : arena.take<float>(copies && x.d_out ? x.I * each * x.K : 0);
    const Index padded = round_up(x.I, kPadding);
    present = arena.take<Index>(padded);
    weights = arena.take<float>(padded);
    d_weights = arena.take<float>(padded);
    initial = arena.rows(x.J, padded);
    d_initial = arena.rows(x.d_logits ? x.J : 0, padded);
  }

  // Lists the inputs that are present. Masked ones are never read.
  // Unless it needs zeros after each, an input that is not padded runs on into the next.
  void read(Index sample, bool needs_zeros = true) {
    b = sample;
    Index *const listed = present, count = x.I;
    for (Index i = 0; i < count; i++) listed[i] = i;
    if (x.mask) {
      count = 0;
      for (Index i = 0; i < x.I; i++)
        if (x.mask[b * x.I + i]) listed[count++] = i;
    }
    n = count;
    padded_n = round_up(n, kLanes);
    for (Index i = n; i < padded_n; i++) present[i] = present[0];
    fill(weights, n, 1);
    fill(weights + n, padded_n - n, 0);
    for (Index i = 0; i < n && x.input_weights; i++) weights[i] = x.input_weights[b * x.I + present[i]];
    if (x.logits) read_columns(initial, x.logits, x.has_bfloat16_logits, b * x.logit_stride, x.J, x.J, 0, padded_n);
    for (Index j = 0; j < x.J && has_initial(); j++) {
      if (!x.logits || !has_output(j)) fill(initial(j), n, has_output(j) ? 0 : -kInfinity);
      fill(initial(j) + n, padded_n - n, -kInfinity);
    }
    d_inputs = are_usable(x) && x.d_inputs ? x.d_inputs + b * x.I * each * x.K : d_copied;
    if (are_usable(x) || copies) read_inputs(needs_zeros);
    fill(d_weights, padded_n, 0);
    if (x.d_logits) fill(d_initial.first, x.J * d_initial.stride, 0);
  }

  bool has_output(Index j) const { return !x.output_mask || x.output_mask[b * x.J + j]; }

  // Calls body(begin, end, split) for splits of whole vectors, on a thread each.
  template <class Body> void for_splits(Body body) const {
    if (splits == 1) return body(0, padded_n, 0);
    const auto edge = [&](Index split) { return padded_n / kLanes * split / splits * kLanes; };
    in_parallel(splits, splits, [&](Index split, int) { body(edge(split), edge(split + 1), split); });
  }

  // If so, all outputs have the same couplings.
  bool is_even(Index r) const { return r == 0 && !x.logits && !x.output_mask; }

  void couple_evenly(float* c) const { even_softmax(x.J, n, padded_n, x.softmax_over_outputs, c); }

  // Turns the agreements in c into the softmax. The first iteration has none.
  void couple(Index r, Rows c) const {
    for (Index j = 0; j < x.J && is_even(r); j++) couple_evenly(c(j));
    if (is_even(r)) return;
    const auto run = [&](Index begin, Index end, Index) {
      const Rows mine{c.first + begin, c.stride}, logits{initial.first + begin, initial.stride};
      for (Index j = 0; j < x.J && r > 0 && has_initial(); j++) {
        if (!has_output(j)) fill(mine(j), end - begin, 0);  // Its votes may be NaN.
        for (Index i = 0; i < end - begin; i += kLanes)
          store(mine(j) + i, load(mine(j) + i) + initial_logit(x, r, load(logits(j) + i)));
      }
      softmax(x.J, end - begin, x.softmax_over_outputs, r > 0 ? mine : logits, mine);
    };
    x.softmax_over_outputs ? for_splits(run) : run(0, padded_n, 0);
  }

  // Multiplies by the inputs' weights, which are 0 in the padding.
  void weigh(Rows c) const { weigh(c, x.J); }
  void weigh(Rows c, Index rows) const {
    for (Index j = 0; j < rows; j++)
      for (Index i = x.input_weights ? 0 : n / kLanes * kLanes; i < padded_n; i += kLanes)
        store(c(j) + i, load(c(j) + i) * load(weights + i));
  }

  // The softmax of one logit passes no gradient.
  bool wants_gradients() const { return (x.d_logits && (x.softmax_over_outputs ? x.J : x.I) > 1) || x.d_input_weights; }
  bool reads_inputs() const { return !x.d_out || x.iterations > 1 || x.cosine || wants_gradients(); }

  // d_b, from the softmax c and from d_c = vote . d_s, which it overwrites. At first, it only adds to d_initial.
  void couple_backward(Index r, Rows c, Rows d_c, Rows d_b) const {
    const bool is_initial = r == 0 && x.d_logits;
    for (Index j = 0; j < x.J; j++) {
      const Index first = has_output(j) ? n : 0;  // An absent output's votes may be NaN.
      fill(d_c(j) + first, padded_n - first, 0);
      if (!is_initial) fill(d_b(j), padded_n, 0);
      for (Index i = 0; i < padded_n && x.d_input_weights; i += kLanes)
        store(d_weights + i, load(d_weights + i) + load(c(j) + i) * load(d_c(j) + i));
    }
    weigh(d_c);
    softmax_backward(x.J, padded_n, x.softmax_over_outputs, c, 1, d_c, is_initial ? d_initial : d_b);
    for (Index j = 0; j < x.J && x.d_logits && r > 0 && x.accumulate; j++) add(d_initial(j), d_b(j), padded_n);
  }

  void add_bias(Rows s) const {
    for (Index j = 0; j < x.J && x.bias; j++)
      if (has_output(j)) add(s(j), x.bias + j * x.D, x.D);
  }

  void bias_backward(Rows d_s) const {
    for (Index j = 0; j < x.J && x.d_bias; j++)
      if (has_output(j)) add(x.d_bias + (b * x.J + j) * x.D, d_s(j), x.D);
  }

  // From the copy, if there is one.
  void write_input_gradients() const {
    // A narrow row is written as a whole vector, whose end the next rows replace.
    const Index overrun = x.features < kLanes && !x.mask && splits == 1 ? n * each - ceil_div(kLanes, x.features) : 0;
    for_copies(x.d_inputs, [=, from = d_copied, first = b * x.I * each, each = each, K = x.K, features = x.features](
                               auto* numbers, Index i, Index j) {
      const Index row = i * each + j;
      if (row < overrun) store(numbers + (first + row) * features, load(from + row * K));
      else convert(numbers + (first + row) * features, from + row * K, features);
    });
  }

  void write_other_gradients() const {
    with_numbers(x.d_inputs, x.has_bfloat16_inputs, [&](auto* numbers) {
      const Index size = each * x.features;
      for (Index i = 0; i < x.I && x.mask; i++)
        if (!x.mask[b * x.I + i]) __builtin_memset(numbers + (b * x.I + i) * size, 0, size * sizeof(*numbers));
    });
    if (x.d_logits) write_columns(x.d_logits, x.has_bfloat16_logits, d_initial, x.J, 0, n);
    for (Index i = 0; i < n && x.d_input_weights; i++) x.d_input_weights[b * x.I + present[i]] = d_weights[i];
  }

  // To this sample's part of a dense [B, I, width], from a row for each of its columns.
  void write_columns(float* tensor, bool is_bfloat16, Rows from, Index width, Index begin, Index end) const {
    with_numbers(tensor, is_bfloat16, [&](auto* all) {
      const auto row = [=, to = all + b * x.I * width, listed = present](Index i) { return to + listed[i] * width; };
      write_transposed(row, from, width, begin, min(end, n));
    });
  }

  // The way there, from rows that start at `start` and are `step` apart.
  void read_columns(Rows to, const float* tensor, bool is_bfloat16, Index start, Index step, Index width, Index begin,
                    Index end) const {
    with_numbers(tensor, is_bfloat16, [&](const auto* all) {
      read_transposed(to, width, begin, end, n,
                      [=, listed = present](Index i) { return all + start + listed[i] * step; });
    });
  }

  const float* input(Index i) const { return (i < in_place ? inputs : copied) + present[i] * input_stride; }

  const Agreement& x;
  const int splits;
  const bool copies;  // If so, the sample's inputs and their gradient have copies, padded and in float32.
  const Index each, output_stride;
  Index input_stride = 0, b = 0, n = 0, padded_n = 0, *present;
  float* d_inputs = nullptr;  // this sample's, dense

 private:
  // What an input runs on into must be its own sample's and present, since it may be NaN. So the last are copied.
  void read_inputs(bool needs_zeros) {
    const bool runs_on = copies && !needs_zeros && !x.mask && x.input_stride == x.features;
    const Index start = b * x.sample_stride, features = x.features;
    in_place = !copies                             ? padded_n
               : runs_on && !x.has_bfloat16_inputs ? max<Index>(n + 1 - ceil_div(x.K, features), 0)
                                                   : 0;
    inputs = x.inputs + (in_place ? start : 0);
    input_stride = !copies || runs_on ? x.input_stride : each * x.K;
    if (!copies || !reads_inputs()) return;
    if (!runs_on) {
      return for_copies(x.inputs, [=, to = copied, K = x.K, each = each, step = x.input_stride, next = x.output_stride](
                                      const auto* numbers, Index i, Index j) {
        widen(to + (i * each + j) * K, numbers + start + i * step + j * next, features);
      });
    }
    with_numbers(x.inputs, x.has_bfloat16_inputs, [&, first = in_place * features](const auto* numbers) {
      convert(copied + first, numbers + start + first, n * features - first);
    });
    fill(copied + n * features, n ? x.K - features : 0, 0);
  }

  // Calls body(the tensor's numbers, i, j) for each vector of the inputs that are present.
  template <class Body> void for_copies(const float* tensor, Body body) const {
    if (!copies || !tensor) return;
    with_numbers(tensor, x.has_bfloat16_inputs, [&](auto* numbers) {
      for_splits([&](Index begin, Index end, Index) {
        const Index *const listed = present, last = min(end, n), count = each;
        for (Index i = begin; i < last; i++)
          for (Index j = 0; j < count; j++) body(numbers, listed[i], j);
      });
    });
  }

  // Besides the logits, `initial` holds -infinity for whatever a softmax must leave out.
  bool has_initial() const { return x.logits || x.output_mask || !x.softmax_over_outputs; }

  const float* inputs = nullptr;
  Index in_place = 0;  // the first inputs, which are read where they are
  float *weights, *d_weights, *copied, *d_copied;
  Rows initial, d_initial;
};

// Sample b's result from the last s. A vector of factors takes as long as one does.
inline void write_output(const Agreement& x, Index b, Rows s) {
  for (Index first = 0; first < x.J; first += kLanes) {
    const Index count = min<Index>(kLanes, x.J - first), D = x.output_features;
    float factors[kLanes] = {};
    for (Index j = 0; j < count && x.squash_output; j += 4) {
      Vec squares[4] = {};
      for (Index d = 0; d < x.D; d += kLanes) {
        CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) {
          const Vec y = load(s(first + min(j + k, count - 1)) + d);
          squares[k] += y * y;
        }
      }
      store_quad(factors + j, sum_lanes(squares));
    }
    store(factors, x.squash_output ? squash_factor(load(factors), x.squash_constant) : splat(1));
    with_numbers(x.out, x.has_bfloat16_result, [&](auto* out) {
      for (Index j = 0; j < count; j++) convert(out + (b * x.J + first + j) * D, s(first + j), D, factors[j]);
    });
  }
}

// The last d_s from the result's gradient, for row (sample, j).
inline void output_backward(const Agreement& x, Index row, const float* s, float* d_s) {
  with_numbers(x.d_out, x.has_bfloat16_result,
               [&](auto* d_out) { widen(d_s, d_out + row * x.output_features, x.output_features); });
  if (x.squash_output) squash_backward(d_s, s, d_s, x.D, x.squash_constant);
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement
