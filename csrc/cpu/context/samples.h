// A tile's samples: the capsules that are present, and their norms.
#pragma once

#include "tiling.h"

namespace capsroute::CAPSROUTE_ISA::context {

struct Moments {
  float mean, inverse_norm;
};

// From |x - mean|^2. It is 0 for a constant vector.
inline float inverse_norm_of(float squares, float eps) {
  return squares <= eps ? 0.f : 1 / __builtin_sqrtf(squares + eps);
}

inline Moments moments(const float* x, Index features, float eps) {
  // Measured from the first element, a constant vector is exactly 0, however large it is.
  const float origin = x[0];
  const Index last = features - kLanes, whole = round_up(last, kLanes);  // The last vector overlaps the one before it.
  IntVec is_new;
  for (int lane = 0; lane < kLanes; lane++) is_new[lane] = last + lane >= whole ? -1 : 0;
  const auto sum_of = [&](auto term) {
    if (last < 0) {
      float sum = 0;
      for (Index i = 0; i < features; i++) sum += term(x[i] - origin);
      return sum;
    }
    Vec even = Vec(IntVec(term(load(x + last) - origin)) & is_new), odd{};
    Index i = 0;
    for (; i + kLanes < whole; i += 2 * kLanes) {
      odd += term(load(x + i) - origin);
      even += term(load(x + i + kLanes) - origin);
    }
    if (i < whole) odd += term(load(x + i) - origin);
    return sum_lanes(even + odd);
  };
  const float offset = sum_of([](auto y) { return y; }) / features;
  const float squares = sum_of([=](auto y) { return (y - offset) * (y - offset); });
  return {origin + offset, inverse_norm_of(squares, eps)};
}

inline void statistics(const float* capsules, Index count, Index features, float eps, float* out, int threads) {
  in_splits(count, count * features > 32 << 10 ? threads : 1, [&](Index first, Index some, Index) {
    for (Index i = first; i < first + some; i++) {
      const Moments of_u = moments(capsules + i * features, features, eps);
      out[2 * i] = of_u.mean;
      out[2 * i + 1] = of_u.inverse_norm;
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
      multiply(rows, n, count, factors, part_of(U(), 0, begin), part_of(sums, 0, begin), Write::kReplace);
    });
    for (Index row = 0; row < rows && features < Du; row++) fill(sums(row) + features, Du - features, 0);
  }
};

// Room for the samples of one tile.
class Samples {
 public:
  Samples() = default;
  Samples(const Dimensions& sizes, const Tiling& tiling, Arena& arena) : N(round_up(sizes.N, kPadding)) {
    const Index count = tiling.most_samples,
                pairs = sizes.has_few_capsules && !sizes.has_projections ? count * sizes.N * sizes.J : 0;
    samples = arena.take<Sample>(count);
    capsules = arena.take<const float*>(count * N);
    places = arena.take<Index>(count * N);
    means = arena.rows(count, N);
    inverse_norms = arena.rows(count, N);
    widened = arena.rows(copies(sizes) ? count * sizes.N : 0, sizes.Du);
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
      for (Index i = begin; i < begin + count; i++) {
        const Index place = places[first + i], start = b * in.sample_stride + place * in.capsule_stride;
        const float* u = capsules[first + i] = widens ? widened(first + i) : in.capsules + start;
        if (widens)
          with_numbers(in.capsules, sizes.has_bfloat16_capsules,
                       [&](const auto* numbers) { widen(widened(first + i), numbers + start, sizes.features); });
        const float* known = in.statistics ? in.statistics + (b * sizes.N + place) * in.statistics_stride : nullptr;
        const Moments of_u = known ? Moments{known[0], known[1]} : moments(u, sizes.features, problem.options.eps);
        means(p)[i] = of_u.mean;
        inverse_norms(p)[i] = of_u.inverse_norm;
      }
    });
    for (Index i = first; i < first + n && runs_on; i++) {
      if (i + 1 < first + n && places[i + 1] == places[i] + 1 && __builtin_isfinite(means(p)[i + 1 - first])) continue;
      widen(widened(i), capsules[i], sizes.features);
      capsules[i] = widened(i);
    }
    const Index padded_n = round_up(n, kLanes);
    fill(means(p) + n, padded_n - n, 0);
    fill(inverse_norms(p) + n, padded_n - n, 0);
    const auto power = [n](float exponent) { return __builtin_powf(float(max<Index>(n, 1)), -exponent); };
    const float alpha = power(problem.options.alpha_power), beta = power(problem.options.beta_power);
    return samples[p] = {first, n, padded_n, alpha, beta, capsules + first, means(p), inverse_norms(p)};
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
