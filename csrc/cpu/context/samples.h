// A tile's samples: the capsules that are present, and their norms.
#pragma once

#include "tiling.h"

namespace capsroute::CAPSROUTE_ISA::context {

// Of four vectors, since each sum across lanes is a long wait.
struct Moments {
  Quad origin, offset;  // The mean is their sum. Measured from its first element, a constant vector is exactly 0.
  Quad inverse_norm;    // of x - mean(x), or 0 for a constant vector
  Quad mean() const { return origin + offset; }
};

// Of row(0) to row(3). Past `count`, the last stands in.
// It fetches what lies `ahead` of each, since the processor does not follow four rows that are read side by side.
template <class Row>
CAPSROUTE_INLINE Moments moments(Row row, Index count, Index features, float eps, Index ahead = 0) {
  const Index last = max<Index>(features - kLanes, 0), whole = round_up(last, kLanes);
  // The last vector overlaps the one before it.
  const IntVec is_new = (lane_numbers() >= int(whole - last)) & (lane_numbers() < int(features));
  const ElementOf<Row>* x[4];
  Vec ends[4];
  Moments found;
  CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) {
    found.origin[k] = to_float(*(x[k] = row(min<Index>(k, count - 1))));
    ends[k] = features >= kLanes ? load(x[k] + last) : load_some(x[k], features);
  }
  const auto fetch = [&](Index offset) {
    for (Index n = 0; n < 2 * kLanes; n += 64 / sizeof(*x[0])) __builtin_prefetch(x[0] + ahead + offset + n, 0, 2);
  };
  const auto sum_of = [&](Index fetched, auto term) {
    Vec sums[4];
    fetch(fetched + 2 * last);
    CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) sums[k] = Vec(IntVec(term(ends[k] - found.origin[k], k)) & is_new);
    for (Index d = 0; d < whole; d += kLanes) {
      fetch(fetched + 2 * d);
      CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) sums[k] += term(load(x[k] + d) - found.origin[k], k);
    }
    return sum_lanes(sums);
  };
  found.offset = sum_of(0, [](Vec y, int) { return y; }) / float(features);
  const Quad squares =
      sum_of(2 * features, [offset = found.offset](Vec y, int k) { return (y - offset[k]) * (y - offset[k]); });
  Quad norm;
  CAPSROUTE_UNROLL for (int k = 0; k < 4; k++) norm[k] = __builtin_sqrtf(squares[k] + eps);
  found.inverse_norm = squares <= eps ? Quad{} : 1 / norm;
  return found;
}

inline void statistics(const float* capsules, Index count, Index features, float eps, float* out, int threads) {
  in_splits(count, count * features > 32 << 10 ? threads : 1, [&](Index first, Index some, Index) {
    for (Index i = first, end = first + some; i < end; i += 4) {
      const Moments of_u = moments(ConstRows{capsules, features}.every(i), end - i, features, eps, 12 * features);
      for (Index k = 0; k < min<Index>(4, end - i); k++) {
        out[2 * (i + k)] = of_u.mean()[k];
        out[2 * (i + k) + 1] = of_u.inverse_norm[k];
      }
    }
  });
}

// The capsules of one sample that are present. Masked ones are never read.
struct Sample {
  Index first;  // the place of its first capsule among the tile's
  Index n, padded_n;
  float alpha, beta;
  const float** capsules;
  float *means, *inverse_norms;
  Index ahead;  // of the next sample's capsules, if they are worth fetching early

  Listed<const float> U() const { return {capsules}; }

  // scores = probes U^T
  template <class A, class C> void score(Index rows, Index Du, A probes, C scores, int splits) const {
    in_splits(n, splits, [&](Index begin, Index count, Index) {
      dot_products(rows, count, Du, probes, Listed<const float>{capsules + begin}, part_of(scores, 0, begin));
    });
  }

  // sums = factors U, with zeros in the padding
  template <class A, class C> void weighted_sums(Index rows, Index features, A factors, C sums, int splits) const {
    const Index Du = round_up(features, kPadding);
    in_splits(Du, splits, [&](Index begin, Index count, Index) {
      multiply(rows, n, count, factors, part_of(U(), 0, begin), part_of(sums, 0, begin), Write::kReplace, ahead);
    });
    for (Index row = 0; row < rows; row++) clear_padding(sums(row), features);
  }
};

// Room for the samples of one tile.
class Samples {
 public:
  Samples() = default;
  // Unless it `keeps_all`, each sample's capsules take the place of those before.
  Samples(const Dimensions& sizes, const Tiling& tiling, Arena& arena, bool keeps_all = true)
      : N(round_up(sizes.N, kPadding)) {
    const Index count = tiling.most_samples,
                pairs = sizes.has_few_capsules && !sizes.has_projections ? count * sizes.N * sizes.J : 0;
    samples = arena.take<Sample>(count);
    capsules = arena.take<const float*>(count * N);
    places = arena.take<Index>(count * N);
    means = arena.rows(count, N);
    inverse_norms = arena.rows(count, N);
    widened = arena.rows(copies(sizes) ? (keeps_all ? count : 1) * sizes.N : 0, sizes.Du);
    projected = arena.rows(pairs, sizes.projected_width());
    votes = arena.rows(pairs, sizes.Dv);
  }

  const Sample& operator[](Index p) const { return samples[p]; }
  Listed<const float> all() const { return {capsules}; }
  Index place(const Sample& sample, Index i) const { return places[sample.first + i]; }  // among the N

  // Makes sample b of the batch the tile's sample p, and lists its capsules from `first` on.
  const Sample& read(Index p, Index first, const Problem& problem, Index b, int splits) const {
    const Inputs& in = problem.in;
    const Dimensions& sizes = problem.sizes;
    Index n = 0;
    for (Index i = 0; i < sizes.N; i++)
      if (!in.mask || in.mask[b * sizes.N + i]) places[first + n++] = i;
    // A capsule that is not padded may run on into the next, if that is finite: those numbers meet zeros.
    const bool runs_on = !sizes.has_bfloat16_capsules && kPadding < sizes.features && sizes.features < sizes.Du &&
                         in.capsule_stride == sizes.features && sizes.has_few_capsules == sizes.has_projections;
    const bool widens = copies(sizes) && !runs_on;
    in_splits(n, splits, [&](Index begin, Index count, Index) {
      with_numbers(in.capsules, sizes.has_bfloat16_capsules, [&](const auto* numbers) {
        const auto start = [&](Index i) { return b * in.sample_stride + places[first + i] * in.capsule_stride; };
        for (Index i = begin, end = begin + count; i < end; i += 4) {
          for (Index k = i; k < min(i + 4, end); k++) {
            capsules[first + k] = widens ? widened(first + k) : in.capsules + start(k);
            if (widens) widen(widened(first + k), numbers + start(k), sizes.features);
            if (!in.statistics) continue;
            const float* known = in.statistics + (b * sizes.N + places[first + k]) * in.statistics_stride;
            means(p)[k] = known[0];
            inverse_norms(p)[k] = known[1];
          }
          if (in.statistics) continue;
          const auto u = [&](Index k) { return numbers + start(i + k); };
          const Moments of_u = moments(u, end - i, sizes.features, problem.options.eps, 12 * in.capsule_stride);
          store_quad(means(p) + i, of_u.mean());
          store_quad(inverse_norms(p) + i, of_u.inverse_norm);
        }
      });
    });
    for (Index i = first; i < first + n && runs_on; i++) {
      if (i + 1 < first + n && places[i + 1] == places[i] + 1 && __builtin_isfinite(means(p)[i + 1 - first])) continue;
      widen(widened(i), capsules[i], sizes.features);
      capsules[i] = widened(i);
    }
    const Index padded_n = round_up(n, kLanes);
    fill(means(p) + n, padded_n - n, 0);
    fill(inverse_norms(p) + n, padded_n - n, 0);
    const auto power = [n](float exponent) {
      const float count = float(max<Index>(n, 1));
      return exponent == 0 ? 1 : exponent == 1 ? 1 / count : __builtin_powf(count, -exponent);
    };
    const float alpha = power(problem.options.alpha_power), beta = power(problem.options.beta_power);
    const bool fetches = b + 1 < sizes.B && !widens && is_worth_fetching(n * sizes.Du);
    return samples[p] = {first,
                         n,
                         padded_n,
                         alpha,
                         beta,
                         capsules + first,
                         means(p),
                         inverse_norms(p),
                         fetches ? in.sample_stride : 0};
  }

  // Over few capsules, a row for each (capsule, j): its gate and its z side by side, and its vote.
  Rows projected, votes;

 private:
  static bool copies(const Dimensions& sizes) { return sizes.has_bfloat16_capsules || sizes.features < sizes.Du; }

  Index N;
  Sample* samples;
  const float** capsules;
  Index* places;
  Rows means, inverse_norms, widened;
};

}  // namespace capsroute::CAPSROUTE_ISA::context
