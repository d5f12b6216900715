// The host's twin of csrc/cuda/device.h: a block's threads are fibres, and blocks run in turn.
//
// Each warp runs as far as it can before the next one starts, in an order that alternates from
// block to block, and shared memory starts as NaN. So a missing barrier gives a wrong result.
// So does a missing wait, since an asynchronous copy happens only when its thread waits for it.
#pragma once

#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "../../csrc/cuda/kernels.h"

#define CAPSROUTE_DEVICE inline
#define CAPSROUTE_KERNEL(threads, registers)
#define CAPSROUTE_SHARED(Type, name) Type& name = host::shared_memory<Type>()
#define CAPSROUTE_UNROLL(...)

// For the tests, through ctypes: the most that the card gives a block, and what the last launch
// with dynamic shared memory asked for.
extern "C" {
[[gnu::visibility("default"), gnu::used]] inline int most_shared_bytes = 227 << 10, asked_shared_bytes = 0;
}

namespace capsroute::gpu {

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

namespace host {

constexpr int kWarpSize = 32, kMostThreads = 512, kStackBytes = 64 << 10;
constexpr int kBanks = 32, kSharedBytesWithoutOptIn = 48 << 10;
enum class Stop { kAtWarp, kAtBarrier, kAtEnd };

struct Copy { Bits* to; const Bits* from; };  // of zeros, if `from` is null
struct Access { std::uintptr_t address; int bytes; };

struct Context {
  ucontext_t start;
  jmp_buf saved;
  bool is_saved;
};

// swapcontext makes a system call, which would be most of a test's time. Only ASan needs it.
[[gnu::noinline]] inline void switch_context(Context& from, Context& to) {
#ifdef __SANITIZE_ADDRESS__
  swapcontext(&from.start, &to.start);
#else
  from.is_saved = true;
  if (_setjmp(from.saved)) return;
  if (to.is_saved) _longjmp(to.saved, 1);
  setcontext(&to.start);
#endif
}

struct Fibre {
  Context context;
  Stop stop;
  std::unique_ptr<char[]> stack;
  std::vector<Copy> copies;      // begun, and not yet waited for
  std::vector<Access> accesses;  // to dynamic shared memory, since the last pause
};

// What the lanes of the running warp hand in for one warp-wide instruction, and get back.
struct Lane { float value; uint4 a; uint2 b; float c[4]; };

inline Fibre fibres[kMostThreads];
inline Context scheduler;
inline Lane given[kWarpSize], taken[kWarpSize];
inline void (*instruction)();
inline std::function<void()> kernel_call;
inline int thread;
inline Index block;
inline bool shared_is_fresh;
inline std::vector<uint4> dynamic_shared;
inline std::set<void (*)()> opted_in;
inline std::mutex one_launch;

inline void pause(Stop stop) {
  fibres[thread].stop = stop;
  switch_context(fibres[thread].context, scheduler);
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

inline void note_access(const Bits* to, int bytes) {
  const auto address = std::uintptr_t(to), offset = address - std::uintptr_t(dynamic_shared.data());
  require(offset < dynamic_shared.size() * sizeof(uint4), "an access lies outside dynamic shared memory");
  require(offset % bytes == 0, "an access to shared memory is misaligned");
  fibres[thread].accesses.push_back({address, bytes});
}

// A warp's access is served 128 bytes at a time, to consecutive lanes, and each bank gives 4 of them.
inline void check_banks(Fibre* lanes) {
  const std::vector<Access>& accesses = lanes[0].accesses;
  for (int lane = 1; lane < kWarpSize; lane++)
    require(lanes[lane].accesses.size() == accesses.size(), "a warp diverged at an access to shared memory");
  for (std::size_t i = 0; i < accesses.size(); i++) {
    const int words = accesses[i].bytes / 4;
    unsigned busy = 0;
    for (int lane = 0; lane < kWarpSize; lane++) {
      if (lane % (kBanks / words) == 0) busy = 0;
      const unsigned banks = ((1u << words) - 1) << lanes[lane].accesses[i].address / 4 % kBanks;
      require(!(busy & banks), "a bank conflict");
      busy |= banks;
    }
  }
  for (int lane = 0; lane < kWarpSize; lane++) lanes[lane].accesses.clear();
}

inline Stop run_warp(int first) {
  for (;; instruction()) {
    for (thread = first; thread < first + kWarpSize; thread++) {
      switch_context(scheduler, fibres[thread].context);
      require(fibres[thread].stop == fibres[first].stop, "a warp diverged at a warp-wide step");
    }
    check_banks(fibres + first);
    if (fibres[first].stop != Stop::kAtWarp) return fibres[first].stop;
  }
}

inline void run_block(int threads) {
  shared_is_fresh = true;
  for (uint4& unit : dynamic_shared) unit = {~0u, ~0u, ~0u, ~0u};
  for (int i = 0; i < threads; i++) {
    Fibre& fibre = fibres[i];
    if (!fibre.stack) fibre.stack.reset(new char[kStackBytes]);
    ucontext_t& start = fibre.context.start;
    getcontext(&start);
    start.uc_stack.ss_sp = fibre.stack.get(), start.uc_stack.ss_size = kStackBytes;
    makecontext(&start, [] { kernel_call(), pause(Stop::kAtEnd); }, 0);
    fibre.context.is_saved = false;
  }
  const int warps = threads / kWarpSize;
  for (int ended = 0; !ended;) {
    for (int w = 0; w < warps; w++)
      ended += run_warp((block % 2 ? warps - 1 - w : w) * kWarpSize) == Stop::kAtEnd;
    require(ended == 0 || ended == warps, "some warps skipped a barrier");
  }
  for (int i = 0; i < threads; i++) require(fibres[i].copies.empty(), "a copy was never waited for");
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
inline float unfused_square(float x) { return x * x; }
inline unsigned low_halves(unsigned a, unsigned b) { return (a & 0xffff) | b << 16; }
inline unsigned high_halves(unsigned a, unsigned b) { return a >> 16 | (b & 0xffff0000); }

inline void* dynamic_shared_memory() { return host::dynamic_shared.data(); }

template <class Vector> Vector read_shared(const Bits* from) {
  host::note_access(from, sizeof(Vector));
  return *reinterpret_cast<const Vector*>(from);
}

inline void copy_async(Bits* to, const Bits* from, bool is_present) {
  host::require(std::uintptr_t(from) % sizeof(uint4) == 0, "a copy's source is misaligned");
  host::note_access(to, sizeof(uint4));
  host::fibres[host::thread].copies.push_back({to, is_present ? from : nullptr});
}

inline void wait_for_copies() {
  std::vector<host::Copy>& copies = host::fibres[host::thread].copies;
  for (const auto [to, from] : copies) store_at_once(to, from ? read_only<uint4>(from) : uint4{});
  copies.clear();
}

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

template <auto kernel> const char* opt_in_to_shared_memory(int, int& bytes) {
  const std::lock_guard<std::mutex> lock(host::one_launch);
  host::opted_in.insert(reinterpret_cast<void (*)()>(kernel));
  bytes = most_shared_bytes;
  return nullptr;
}

template <class... Arguments>
const char* launch(void (*kernel)(Arguments...), Index blocks, int threads, int shared_bytes, const Place&,
                   Arguments... arguments) {
  if (blocks < 1 || threads > host::kMostThreads) return "invalid configuration argument";
  const std::lock_guard<std::mutex> lock(host::one_launch);
  const bool has_opted_in = host::opted_in.count(reinterpret_cast<void (*)()>(kernel));
  if (shared_bytes) asked_shared_bytes = shared_bytes;
  if (shared_bytes > (has_opted_in ? most_shared_bytes : host::kSharedBytesWithoutOptIn)) return "invalid argument";
  host::dynamic_shared = std::vector<uint4>(shared_bytes / sizeof(uint4));
  host::kernel_call = [&] { kernel(arguments...); };
  for (host::block = 0; host::block < blocks; host::block++) host::run_block(threads);
  return nullptr;
}

template <class Kernel> const char* check_loads(Kernel*, int) { return nullptr; }

}  // namespace capsroute::gpu
