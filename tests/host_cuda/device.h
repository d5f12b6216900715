// The host's twin of csrc/cuda/device.h: a block's threads are fibres, and blocks run in turn.
//
// Each warp runs as far as it can before the next one starts, in an order that alternates from
// block to block, and shared memory starts as NaN. So a missing barrier gives a wrong result.
#pragma once

#include <math.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>

#include "../../csrc/cuda/kernels.h"

#define CAPSROUTE_DEVICE inline
#define CAPSROUTE_KERNEL(threads)
#define CAPSROUTE_SHARED(Type, name) Type& name = host::shared_memory<Type>()
#define CAPSROUTE_UNROLL(...)

namespace capsroute::gpu {

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

namespace host {

constexpr int kWarpSize = 32, kMostThreads = 512, kStackBytes = 64 << 10;
enum class Stop { kAtWarp, kAtBarrier, kAtEnd };

struct Fibre {
  ucontext_t context;
  Stop stop;
  std::unique_ptr<char[]> stack;
};

// What the lanes of the running warp hand in for one warp-wide instruction, and get back.
struct Lane { float value; uint4 a; uint2 b; float c[4]; };

inline Fibre fibres[kMostThreads];
inline ucontext_t scheduler;
inline Lane given[kWarpSize], taken[kWarpSize];
inline void (*instruction)();
inline std::function<void()> kernel_call;
inline int thread;
inline Index block;
inline bool shared_is_fresh;
inline std::mutex one_launch;

inline void pause(Stop stop) {
  fibres[thread].stop = stop;
  swapcontext(&fibres[thread].context, &scheduler);
}

inline const Lane& in_step(const Lane& mine, void (*execute)()) {
  given[thread % kWarpSize] = mine, instruction = execute;
  pause(Stop::kAtWarp);
  return taken[thread % kWarpSize];
}

inline void exchange() { std::memcpy(taken, given, sizeof given); }

inline void require(bool condition, const char* fault) {
  if (!condition) std::fprintf(stderr, "CUDA on the host: %s\n", fault), std::abort();
}

inline Stop run_warp(int first) {
  for (;; instruction()) {
    for (thread = first; thread < first + kWarpSize; thread++) {
      swapcontext(&scheduler, &fibres[thread].context);
      require(fibres[thread].stop == fibres[first].stop, "a warp diverged at a warp-wide step");
    }
    if (fibres[first].stop != Stop::kAtWarp) return fibres[first].stop;
  }
}

inline void run_block(int threads) {
  shared_is_fresh = true;
  for (int i = 0; i < threads; i++) {
    Fibre& fibre = fibres[i];
    if (!fibre.stack) fibre.stack.reset(new char[kStackBytes]);
    getcontext(&fibre.context);
    fibre.context.uc_stack.ss_sp = fibre.stack.get(), fibre.context.uc_stack.ss_size = kStackBytes;
    makecontext(&fibre.context, [] { kernel_call(), pause(Stop::kAtEnd); }, 0);
  }
  const int warps = threads / kWarpSize;
  for (int ended = 0; !ended;) {
    for (int w = 0; w < warps; w++)
      ended += run_warp((block % 2 ? warps - 1 - w : w) * kWarpSize) == Stop::kAtEnd;
    require(ended == 0 || ended == warps, "some warps skipped a barrier");
  }
}

template <class Type> Type& shared_memory() {
  static Type memory;
  if (shared_is_fresh) std::memset(&memory, 0xff, sizeof memory);
  shared_is_fresh = false;
  return memory;
}

// The fragments of mma.m16n8k16, with g = lane / 4 and t = lane % 4, as the PTX manual has them:
//   A's element i, of 8: row g, or g + 8 for i = 2, 3, 6, 7; column 2 t + i % 2, plus 8 for i >= 4
//   B's element i, of 4: row 2 t + i % 2, plus 8 for i >= 2; column g
//   C's element i, of 4: row g, or g + 8 for i >= 2; column 2 t + i % 2
template <class Real> void multiply_fragments() {
  float A[16][16], B[16][8];
  for (int lane = 0; lane < kWarpSize; lane++) {
    const int g = lane / 4, t = lane % 4;
    Bits a[8], b[4];
    std::memcpy(a, &given[lane].a, sizeof a), std::memcpy(b, &given[lane].b, sizeof b);
    for (int i = 0; i < 8; i++) A[g + (i & 2 ? 8 : 0)][2 * t + i % 2 + (i >= 4 ? 8 : 0)] = Real::unpack(a[i]);
    for (int i = 0; i < 4; i++) B[2 * t + i % 2 + (i >= 2 ? 8 : 0)][g] = Real::unpack(b[i]);
  }
  for (int lane = 0; lane < kWarpSize; lane++) {
    for (int i = 0; i < 4; i++) {
      const int row = lane / 4 + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + i % 2;
      float sum = given[lane].c[i];
      for (int k = 0; k < 16; k++) sum += A[row][k] * B[k][column];
      taken[lane].c[i] = sum;
    }
  }
}

template <class To, class From> To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class Real> struct SixteenBits {
  static unsigned pack(float first, float second) {
    return Real::round(first) | unsigned(Real::round(second)) << 16;
  }
  static void mma(float& c0, float& c1, float& c2, float& c3, uint4 a, uint2 b) {
    const Lane& result = in_step({0, a, b, {c0, c1, c2, c3}}, multiply_fragments<Real>);
    c0 = result.c[0], c1 = result.c[1], c2 = result.c[2], c3 = result.c[3];
  }
};

}  // namespace host

struct Float16 : host::SixteenBits<Float16> {
  static Bits round(float x) { return host::bit_cast<Bits>(_Float16(x)); }
  static float unpack(Bits x) { return host::bit_cast<_Float16>(x); }
};

struct BFloat16 : host::SixteenBits<BFloat16> {
  static Bits round(float x) {
    const auto bits = host::bit_cast<unsigned>(x);
    return x != x ? 0x7fff : Bits((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }
  static float unpack(Bits x) { return host::bit_cast<float>(unsigned(x) << 16); }
};

inline int thread_index() { return host::thread; }
inline Index block_index() { return host::block; }
inline void barrier() { host::pause(host::Stop::kAtBarrier); }
inline int count_bits(unsigned x) { return __builtin_popcount(x); }
inline float fast_exp(float x) { return expf(x); }
inline float fast_power(float x, float y) { return powf(x, y); }
inline float inverse_root(float x) { return 1 / sqrtf(x); }
template <class Vector> Vector read_only(const Bits* from) { return *reinterpret_cast<const Vector*>(from); }
inline void store_at_once(Bits* to, uint4 x) { *reinterpret_cast<uint4*>(to) = x; }
inline float fast_divide(float x, float y) { return x / y; }
inline unsigned low_halves(unsigned a, unsigned b) { return (a & 0xffff) | b << 16; }
inline unsigned high_halves(unsigned a, unsigned b) { return a >> 16 | (b & 0xffff0000); }

inline float shuffle_xor(float x, int lanes) {
  host::in_step({x}, host::exchange);
  return host::taken[host::thread % host::kWarpSize ^ lanes].value;
}

inline unsigned ballot(bool vote) {
  host::in_step({float(vote)}, host::exchange);
  unsigned votes = 0;
  for (int lane = 0; lane < host::kWarpSize; lane++) votes |= unsigned(host::taken[lane].value) << lane;
  return votes;
}

template <class... Arguments>
const char* launch(void (*kernel)(Arguments...), Index blocks, int threads, const Place&,
                   Arguments... arguments) {
  if (blocks < 1 || threads > host::kMostThreads) return "invalid configuration argument";
  const std::lock_guard<std::mutex> lock(host::one_launch);
  host::kernel_call = [&] { kernel(arguments...); };
  for (host::block = 0; host::block < blocks; host::block++) host::run_block(threads);
  return nullptr;
}

template <class Kernel> const char* check_loads(Kernel*, int) { return nullptr; }

}  // namespace capsroute::gpu
