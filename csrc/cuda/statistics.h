// Each capsule's mean and inverse norm, into the tape. Four lanes share a capsule, and a warp takes eight.
#pragma once

#include "resident.h"
#include "tile.h"

namespace capsroute::gpu {

// eight_from(d) gives the capsule's features from d on. Every instance must give the same bits, since
// one block may find a capsule in shared memory and another in global memory.
template <int D, bool is_padded, class Features>
CAPSROUTE_DEVICE Statistics measure(const Problem& problem, bool is_present, Features eight_from) {
  const int features = int(problem.sizes.features);
  const auto sum_of = [&](auto term) {
    float acc = 0;
    if (is_present) {
      CAPSROUTE_UNROLL(4) for (int w = 0; w < D / kColumns; w++) {
        const int d = w * kColumns + my_column();
        const Eight x = eight_from(d);
        CAPSROUTE_EACH_COLUMN(e) acc += !is_padded || d + e < features ? term(x[e]) : 0;
      }
    }
    return sum_over_quad(acc);
  };
  // Sums of equal 16-bit numbers are exact in float32, so a constant capsule centres to 0.
  const float mean = sum_of([](float x) { return x; }) / features;
  const float squares = sum_of([=](float x) { return unfused_square(x - mean); });
  return {mean, inverse_norm(squares, problem.options.eps)};
}

// `place` counts the capsules through all samples.
CAPSROUTE_DEVICE void store_statistics(const Problem& problem, Index place, Statistics statistics) {
  if (my_column() != 0) return;
  problem.tape.statistics[2 * place] = statistics.mean;
  problem.tape.statistics[2 * place + 1] = statistics.inverse_norm;
}

template <class Real, int D>
CAPSROUTE_DEVICE void measure_in_global_memory(const Problem& problem, Index place, bool exists) {
  const auto& in = problem.in;
  const Index N = problem.sizes.N;
  const bool is_present = exists && (!in.mask || in.mask[place]);
  const Bits* u = is_present ? in.capsules + place / N * in.sample_stride + place % N * in.capsule_stride : nullptr;
  const Statistics statistics = measure<D, true>(problem, is_present, [=](int d) { return load_eight<Real>(u + d); });
  if (exists) store_statistics(problem, place, statistics);
}

// By one block. Every block of a sample stores the same bits, and so need wait for no other.
template <class Real, int D>
CAPSROUTE_DEVICE void measure_sample(const Problem& problem, Index sample, const Resident<D>& resident) {
  const Index N = problem.sizes.N;
  // A warp takes every fourth row of a slab, as in a dot product, so that no banks conflict.
  CAPSROUTE_UNROLL(1) for (int quarter = warp(); quarter < resident.rows / 8; quarter += D / kColumns) {
    const int first = quarter / 4 * kColumns, row = lane() / 4 * 4 + quarter % 4;
    const auto eight_from = [&](int d) {
      return unpack_eight<Real>(read_shared<uint4>(resident.from(first).from(row, d).first()));
    };
    const Statistics statistics = problem.sizes.features < D ? measure<D, true>(problem, true, eight_from)
                                                             : measure<D, false>(problem, true, eight_from);
    if (first + row < N) store_statistics(problem, sample * N + first + row, statistics);
  }
  CAPSROUTE_UNROLL(1)
  for (Index first = resident.rows + warp() * 8; first < N; first += D / 4)
    measure_in_global_memory<Real, D>(problem, sample * N + first + lane() / 4, first + lane() / 4 < N);
}

constexpr int kMeasuringThreads = 128, kMeasuredCapsules = kMeasuringThreads / 4;

template <class Real, int D> CAPSROUTE_KERNEL(kMeasuringThreads, 128) void measure_capsules(Problem problem) {
  const Index place = block_index() * kMeasuredCapsules + thread_index() / 4;
  measure_in_global_memory<Real, D>(problem, place, place < problem.sizes.B * problem.sizes.N);
}

}  // namespace capsroute::gpu
