// One sample's capsules U, which all outputs share, and its products with them.
#pragma once

#include "couplings.h"

namespace capsroute::CAPSROUTE_ISA::agreement::shared {

// Calls body(first, count) for a run of the rows on each thread. A thread always gets the same one.
template <class Body> void for_runs(Index rows, int threads, const Body& body) {
  const Index runs = min<Index>(rows, threads);
  if (runs <= 1) return body(0, rows);
  in_parallel(runs, threads,
              [&](Index run, int) { body(run * rows / runs, (run + 1) * rows / runs - run * rows / runs); });
}

class Sample : public Couplings {
 public:
  Sample(const Agreement& x, Arena& arena, int splits) : Couplings(x, arena, 1, splits, !is_narrow(x)) {
    const Index padded = round_up(x.I, kPadding);
    weights = arena.rows(x.d_out ? Terms(x).count() * x.J : 0, padded);
    transposed = arena.rows(is_transposed() ? x.features : 0, padded);
  }

  void start(Index sample) {
    read(sample, false);
    if (!is_transposed() || (x.iterations == 1 && !x.d_out && !is_narrow(x)) || !reads_inputs()) return;
    read_columns(transposed, x.inputs, x.has_bfloat16_inputs, b * x.sample_stride, x.input_stride, x.features, 0,
                 round_up(n, kPadding));
  }

  // scores(j)[i] = u_i . probes(j)
  void score(Rows probes, Rows scores) const {
    for_runs(x.J, splits, [&](Index first, Index rows) {
      const Rows q = probes.every(first), to = scores.every(first);
      if (is_transposed()) return multiply(rows, x.features, round_up(n, kPadding), q, transposed, to, Write::kReplace);
      dot_products(rows, n, x.K, q, [this](Index i) { return input(i); }, to);
      for (Index j = 0; j < rows; j++) fill(to(j) + n, padded_n - n, 0);
    });
  }

  // sums(j) = factors(j) U
  void weighted_sum(Rows factors, Rows sums, Index outputs) const {
    // On Intel's processors, these fetches would hold up the loads beside them.
    const bool fetches = b + 1 < x.B && !x.has_bfloat16_inputs && is_worth_fetching(n * x.K) && is_amd();
    const Index ahead = fetches ? x.sample_stride : 0;
    for_runs(outputs, splits, [&](Index first, Index rows) {
      const Rows c = factors.every(first), to = sums.every(first);
      if (is_narrow(x) && n > 0) dot_products(rows, x.features, padded_n, c, transposed, to);
      else multiply(rows, n, x.K, c, [this](Index i) { return input(i); }, to, Write::kReplace, ahead);
      for (Index j = 0; j < rows; j++) clear_padding(to(j), x.features);
    });
  }

  // p_j = c_j U. It takes the agreements in c.
  void pool(Index r, Rows c, Rows p) const {
    if (!is_even(r)) {
      couple(r, c);
      weigh(c);
      return weighted_sum(c, p, x.J);
    }
    couple_evenly(c(0));
    weigh(c, 1);
    weighted_sum(c, p, 1);
    for (Index j = 1; j < x.J; j++) copy(p(j), p(0), x.K);
  }

  // d_u_i = the sum over iterations and outputs of c_ij d_p_j + d_b_ij q_j
  void write_capsule_gradient(Rows vectors) const {
    const Index terms = Terms(x).count() * x.J;
    if (is_narrow(x)) {
      weighted_sums(x.features, terms, round_up(n, kPadding), ConstRows{vectors.first, 1}, vectors.stride, weights,
                    transposed, Write::kReplace);
      return write_columns(x.d_inputs, x.has_bfloat16_inputs, transposed, x.features, 0, n);
    }
    const bool is_direct = copies && terms <= kFewTerms && (kHasMasks || x.features >= kLanes);
    for_runs(n, splits, [&](Index first, Index count) {
      const ConstRows columns{weights.first + first, 1};
      if (!is_direct) {
        const auto d_u = [&](Index i) { return d_inputs + present[first + i] * x.K; };
        return weighted_sums(count, terms, x.K, columns, weights.stride, vectors, d_u, Write::kReplace);
      }
      with_numbers(x.d_inputs, x.has_bfloat16_inputs, [&](auto* numbers) {
        const auto d_u = [&](Index i) { return numbers + (b * x.I + present[first + i]) * x.features; };
        write_sums(count, terms, x.features, columns, weights.stride, vectors, d_u);
      });
    });
    if (!is_direct) write_input_gradients();
  }

  Rows weights;  // J rows for each term

 private:
  // Adding up a vector's lanes for each short dot product costs more than one transposition.
  bool is_transposed() const { return x.K <= (x.J >= 16 ? 128 : x.I < kPadding ? 0 : x.J >= 6 ? 32 : kPadding); }
  // If so, the sums over the inputs too are taken from the transposed capsules.
  static bool is_narrow(const Agreement& x) { return x.features <= kNarrow && x.I >= 2 * kPadding; }
  Rows transposed;
};

}  // namespace capsroute::CAPSROUTE_ISA::agreement::shared
