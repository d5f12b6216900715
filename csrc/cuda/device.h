// All that the kernels ask of CUDA. tests/host_cuda has a twin of this file for the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <atomic>

#include "kernels.h"

#define CAPSROUTE_DEVICE __device__ __forceinline__
// A multiprocessor has 65,536 registers.
#define CAPSROUTE_KERNEL(threads, registers) __global__ __launch_bounds__(threads, 65536 / (registers) / (threads))
#define CAPSROUTE_SHARED(Type, name) __shared__ Type name
#define CAPSROUTE_PRAGMA(text) _Pragma(#text)
#define CAPSROUTE_UNROLL(...) CAPSROUTE_PRAGMA(unroll __VA_ARGS__)

namespace capsroute::gpu {

constexpr unsigned kWholeWarp = 0xffffffff;

CAPSROUTE_DEVICE int thread_index() { return threadIdx.x; }
CAPSROUTE_DEVICE Index block_index() { return blockIdx.x; }
CAPSROUTE_DEVICE void barrier() { __syncthreads(); }
CAPSROUTE_DEVICE float shuffle_xor(float x, int lanes) { return __shfl_xor_sync(kWholeWarp, x, lanes); }
CAPSROUTE_DEVICE unsigned ballot(bool vote) { return __ballot_sync(kWholeWarp, vote); }
CAPSROUTE_DEVICE int count_bits(unsigned x) { return __popc(x); }
CAPSROUTE_DEVICE float fast_exp(float x) { return __expf(x); }
CAPSROUTE_DEVICE float fast_power(float x, float y) { return __powf(x, y); }
CAPSROUTE_DEVICE float inverse_root(float x) { return rsqrtf(x); }
CAPSROUTE_DEVICE float fast_divide(float x, float y) { return __fdividef(x, y); }
CAPSROUTE_DEVICE float unfused_square(float x) { return __fmul_rn(x, x); }  // never part of an FMA

// Of memory that this kernel does not write.
template <class Vector> CAPSROUTE_DEVICE Vector read_only(const Bits* from) {
  return __ldg(reinterpret_cast<const Vector*>(from));
}

CAPSROUTE_DEVICE void* dynamic_shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

// The twin of this load checks for bank conflicts.
template <class Vector> CAPSROUTE_DEVICE Vector read_shared(const Bits* from) {
  return *reinterpret_cast<const Vector*>(from);
}

// Starts to copy 16 bytes from global to shared memory, or to write zeros without reading any.
CAPSROUTE_DEVICE void copy_async(Bits* to, const Bits* from, bool is_present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from)),
                 "r"(is_present ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
CAPSROUTE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A plain assignment becomes four stores.
CAPSROUTE_DEVICE void store_at_once(Bits* to, uint4 x) { __stwb(reinterpret_cast<uint4*>(to), x); }

// The low halves of a and b side by side, and their high halves.
CAPSROUTE_DEVICE unsigned low_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x5410); }
CAPSROUTE_DEVICE unsigned high_halves(unsigned a, unsigned b) { return __byte_perm(a, b, 0x7632); }

// c += a b for a 16 x 16 and a 16 x 8 matrix, in the fragments of PTX's mma.m16n8k16.
#define CAPSROUTE_MMA(type)                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                          \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

// A register holds two numbers, the first in its low half.
struct Float16 {
  static CAPSROUTE_DEVICE unsigned pack(float first, float second) {
    const __half2_raw pair = __floats2half2_rn(first, second);
    return pair.x | unsigned(pair.y) << 16;
  }
  static CAPSROUTE_DEVICE float unpack(Bits x) { return __half2float(__ushort_as_half(x)); }
  static CAPSROUTE_DEVICE void mma(float& c0, float& c1, float& c2, float& c3, uint4 a, uint2 b) {
    CAPSROUTE_MMA("f16");
  }
};

struct BFloat16 {
  static CAPSROUTE_DEVICE unsigned pack(float first, float second) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(first, second);
    return pair.x | unsigned(pair.y) << 16;
  }
  static CAPSROUTE_DEVICE float unpack(Bits x) { return __uint_as_float(unsigned(x) << 16); }
  static CAPSROUTE_DEVICE void mma(float& c0, float& c1, float& c2, float& c3, uint4 a, uint2 b) {
    CAPSROUTE_MMA("bf16");
  }
};

inline const char* describe(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

// Lets a kernel without static shared memory have all the `bytes` that the card gives one block.
// Only the first call for a device asks CUDA, and none touches a stream, so graph capture allows it.
template <auto kernel> const char* opt_in_to_shared_memory(int device, int& bytes) {
  constexpr int kMostDevices = 128;  // as in PyTorch
  static std::atomic<int> known[kMostDevices];
  if (device < 0 || device >= kMostDevices) return describe(cudaErrorInvalidDevice);
  if ((bytes = known[device])) return nullptr;
  cudaError_t error = cudaSetDevice(device);
  if (!error) error = cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  if (!error) error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  if (error) cudaGetLastError();  // Clears it, or the next launch would report it as its own.
  else known[device] = bytes;
  return describe(error);
}

template <class... Arguments>
const char* launch(void (*kernel)(Arguments...), Index blocks, int threads, int shared_bytes, const Place& place,
                   Arguments... arguments) {
  if (blocks > 0x7fffffff) return "the call needs more than 2^31 blocks";
  if (const char* error = describe(cudaSetDevice(place.device))) return error;
  kernel<<<unsigned(blocks), threads, shared_bytes, static_cast<cudaStream_t>(place.stream)>>>(arguments...);
  return describe(cudaGetLastError());
}

// Fails where the driver is older than the compiler, or nothing was built for the card.
template <class Kernel> const char* check_loads(Kernel* kernel, int device) {
  cudaFuncAttributes attributes;
  if (const char* error = describe(cudaSetDevice(device))) return error;
  cudaFuncGetAttributes(&attributes, kernel);
  return describe(cudaGetLastError());
}

}  // namespace capsroute::gpu
