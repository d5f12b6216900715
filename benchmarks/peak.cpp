// Prints the most operations per second that argv[1] threads reach on multiply-adds alone.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kChains = 12, kSteps = 10'000'000;
typedef float Vec __attribute__((vector_size(4 * kLanes)));

volatile float factor = 0.5f, sink;

void multiply_and_add() {
  const Vec a = factor - Vec{};
  Vec x[kChains];
  for (int i = 0; i < kChains; i++) x[i] = a + float(i);
  for (int step = 0; step < kSteps; step++) {
#pragma GCC unroll 12
    for (int i = 0; i < kChains; i++) x[i] = x[i] * a + a;
  }
  for (int i = 0; i < kChains; i++) sink = x[i][i % kLanes];
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  double best = 0;
  for (int round = 0; round < 10; round++) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int i = 0; i < threads; i++) team.emplace_back(multiply_and_add);
    for (std::thread& thread : team) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, 2.0 * kLanes * kChains * kSteps * threads / seconds.count());
  }
  std::printf("%g\n", best);
}
