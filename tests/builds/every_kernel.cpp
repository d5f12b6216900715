// Runs each portable kernel forward and backward on fixed inputs, without Python, and prints each
// result as a line of numbers. So a build for another architecture can be compared with this one's.
#include <cstdio>
#include <deque>
#include <random>
#include <vector>

#include "../../csrc/cpu/kernels.h"

using namespace capsroute;

static std::deque<std::vector<float>> arrays;
static std::vector<std::vector<float>*> results;
static std::minstd_rand generator;
constexpr int kThreads = 2;

static float* zeros(Index count) { return arrays.emplace_back(count).data(); }
static char* bytes(Index count) {
  return reinterpret_cast<char*>((std::uintptr_t(zeros(count / 4 + 32)) + 63) / 64 * 64);
}

static float* noise(Index count, float size = 1, float mean = 0) {
  float* x = zeros(count);
  for (Index i = 0; i < count; i++) x[i] = mean + size * (float(generator() % 2049) / 1024 - 1);
  return x;
}

static float* result(Index count) {
  float* x = zeros(count);
  results.push_back(&arrays.back());
  return x;
}

static const std::uint8_t* mask(Index count) {
  auto* x = reinterpret_cast<std::uint8_t*>(bytes(count));
  for (Index i = 0; i < count; i++) x[i] = generator() % 4 != 0;
  return x;
}

static void route(Index B, Index T, Index N, Index Dv) {
  constexpr Index J = 2, Dm = 48, Du = 32, R = 3;
  const Index rows = B * T * J, gate = Dv ? Dm * Dv : J * Dm * Du, last = J * Du * (Dv ? Dv : Du);
  const float* matrices = noise(last, 0.2f);
  const Problem problem{{{B, T, N, J, Dm, Du, Du, R}, Dv, Dm, Dv, false, false, N < 16, false, false, false, true},
                        {false, 0, 1, 1, 1e-6f},
                        {{noise(B * T * Dm), noise(B * N * Du), N * Du, Du, noise(Du * Dm, 0.2f), noise(Du),
                          noise(gate, 0.2f), noise(Dm, 0.3f, 1), matrices, mask(B * N), nullptr, nullptr},
                         2,
                         0.3f},
                        {zeros(rows * 5 * Du), zeros(rows * 5 * (N + kPadding)), zeros(rows * R * Du),
                         zeros(rows * R * Dv), zeros(rows * R * Dm), zeros(rows * R)},
                        kThreads};
  const Kernels& kernels = portable::kernels;
  kernels.forward(problem, result(rows * Dm), bytes(kernels.forward_workspace(problem.sizes, kThreads)));
  float* d_matrices = result(last);
  const Gradients gradients{
      result(B * T * Dm), result(B * N * Du), result(Du * Dm),           result(Du),
      result(gate),       result(Dm),         Dv ? nullptr : d_matrices, Dv ? d_matrices : nullptr};
  kernels.backward(problem, noise(rows * Dm), gradients, bytes(kernels.backward_workspace(problem.sizes, kThreads)));
}

static void agree(const AgreementKernel& kernel, Index K, Index matrices) {
  constexpr Index B = 19, I = 21, J = 3, D = 16, R = 3;
  const Index width = matrices ? K : J * D;
  Agreement x{B,     I,         J,     D, K, R, true, false, true, true, false, 1, noise(B * I * width, 0.5f),
              false, I * width, width, D, 1, 1};
  if (matrices) {
    x.weight = noise(matrices * D * K, 0.3f);
    x.weight_stride = D * K;
  }
  if (&kernel == &portable::kernels.across_outputs) x.logits = noise(I * J);
  x.mask = mask(B * I);
  x.threads = kThreads;
  x.sums = zeros(B * R * J * D);
  x.pooled = zeros(B * R * kPadding * K);
  x.probes = zeros(B * R * J * K);
  x.normalizers = zeros(B * R * J * 2);
  x.out = result(B * J * D);
  x.workspace = bytes(kernel.workspace(x));
  kernel.run(x);
  x.d_out = noise(B * J * D);
  x.d_inputs = result(B * I * width);
  if (matrices) x.d_weight = result(matrices * D * K);
  x.workspace = bytes(kernel.workspace(x));
  kernel.run(x);
}

int main() {
  route(9, 16, 70, 0);  // folded
  route(9, 16, 7, 0);   // few capsules
  route(1, 5, 70, 16);  // unfolded
  agree(portable::kernels.given_votes, 16, 0);
  agree(portable::kernels.across_samples, 16, 0);
  agree(portable::kernels.across_outputs, 16, 0);
  agree(portable::kernels.few_inputs, 16, 0);
  agree(portable::kernels.shared_weights, 32, 3);
  agree(portable::kernels.paired_weights, 8, 21 * 3);
  for (const auto* numbers : results) {
    for (float x : *numbers) std::printf("%.9g ", x);
    std::puts("");
  }
}
