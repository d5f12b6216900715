// A vector of CAPSROUTE_LANES floats, and the functions of it that routing needs.
#pragma once

#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "../kernels.h"

#define CAPSROUTE_INLINE inline __attribute__((always_inline))
#define CAPSROUTE_NOINLINE [[maybe_unused]] static __attribute__((noinline))
#define CAPSROUTE_UNROLL _Pragma("GCC unroll 16")

namespace capsroute::CAPSROUTE_ISA {

constexpr int kLanes = CAPSROUTE_LANES;
#if CAPSROUTE_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr float kInfinity = __builtin_inff();
constexpr float kLowest = -__FLT_MAX__;  // a finite start for a running maximum, as -inf - -inf is NaN

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t IntVec __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef float Quad __attribute__((vector_size(16), aligned(4)));

template <class T> constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr T max(T a, T b) { return a < b ? b : a; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

CAPSROUTE_INLINE Vec load(const float* p) { return *reinterpret_cast<const UnalignedVec*>(p); }
CAPSROUTE_INLINE void store(float* p, Vec x) { *reinterpret_cast<UnalignedVec*>(p) = x; }

// A bfloat16 is the upper half of a float.
using Bfloat16 = std::uint16_t;
typedef Bfloat16 Halves __attribute__((vector_size(2 * kLanes), aligned(2)));
CAPSROUTE_INLINE float to_float(float x) { return x; }
CAPSROUTE_INLINE float to_float(Bfloat16 x) {
  const std::uint32_t bits = std::uint32_t(x) << 16;
  float y;
  __builtin_memcpy(&y, &bits, 4);
  return y;
}

CAPSROUTE_INLINE Vec load(const Bfloat16* p) {
#if CAPSROUTE_LANES == 8 && defined(__AVX2__)  // GCC would convert each half on its own.
  return Vec(Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(p)))) << 16);
#elif CAPSROUTE_LANES == 16 && defined(__AVX512F__)
  return Vec(Bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(p)))) << 16);
#else
  return Vec(__builtin_convertvector(*reinterpret_cast<const Halves*>(p), Bits) << 16);
#endif
}

// The bits of the nearest bfloat16, with ties to even.
template <class Whole, class Real> CAPSROUTE_INLINE Whole to_bfloat16(Real x) {
  Whole bits;
  __builtin_memcpy(&bits, &x, sizeof(x));
  return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

CAPSROUTE_INLINE Halves to_halves(Vec x) {
#if CAPSROUTE_LANES == 16 && defined(__AVX512BF16__)
  return Halves(_mm512_cvtneps_pbh(x));
#else
  return __builtin_convertvector(to_bfloat16<Bits>(x), Halves);
#endif
}

CAPSROUTE_INLINE void store(Bfloat16* p, Vec x) { *reinterpret_cast<Halves*>(p) = to_halves(x); }

CAPSROUTE_INLINE void store_one(float* p, float x) { *p = x; }
CAPSROUTE_INLINE void store_one(Bfloat16* p, float x) { *p = Bfloat16(to_bfloat16<std::uint32_t>(x)); }

// Calls body(x as a pointer to what it really holds).
template <class Body> CAPSROUTE_INLINE void with_numbers(const void* x, bool is_bfloat16, Body body) {
  void* numbers = const_cast<void*>(x);
  is_bfloat16 ? body(static_cast<Bfloat16*>(numbers)) : body(static_cast<float*>(numbers));
}

// For a vector with several uses, which the compiler might otherwise load once for each.
template <class Real> CAPSROUTE_INLINE Vec load_once(const Real* p) {
  Vec x = load(p);
#if (CAPSROUTE_LANES == 8 && defined(__AVX2__)) || (CAPSROUTE_LANES == 16 && defined(__AVX512F__))
  asm("" : "+v"(x));
#endif
  return x;
}

CAPSROUTE_INLINE Vec splat(float x) { return x - Vec{}; }

CAPSROUTE_INLINE Vec max(Vec a, Vec b) { return a < b ? b : a; }

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, int... lane> CAPSROUTE_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(lane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pattern::source(lane)...});
#endif
}

template <class Pattern> CAPSROUTE_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int distance> struct Exchange {
  static constexpr int source(int lane) { return (lane ^ distance) % kLanes; }
};

// In each group of four lanes: two of a's, then the same two of b's.
template <int parity> struct Alternate {
  static constexpr int source(int lane) { return lane / 4 * 4 + lane % 2 * 2 + parity + (lane % 4 < 2 ? 0 : kLanes); }
};

CAPSROUTE_INLINE Vec add_pairs(Vec a, Vec b) { return shuffle<Alternate<0>>(a, b) + shuffle<Alternate<1>>(a, b); }

// The first or the second half of a's lanes, each followed by the same lane of b.
template <int half> struct Zip {
  static constexpr int source(int lane) { return half * kLanes / 2 + lane / 2 + lane % 2 * kLanes; }
};

// The vectors become the columns of a matrix, which they then hold row by row.
template <int count> CAPSROUTE_INLINE void zip(Vec (&x)[count]) {
  CAPSROUTE_UNROLL for (int stage = 1; stage < count; stage *= 2) {
    Vec y[count];
    CAPSROUTE_UNROLL for (int i = 0; i < count / 2; i++) {
      y[2 * i] = shuffle<Zip<0>>(x[i], x[i + count / 2]);
      y[2 * i + 1] = shuffle<Zip<1>>(x[i], x[i + count / 2]);
    }
    CAPSROUTE_UNROLL for (int i = 0; i < count; i++) x[i] = y[i];
  }
}

CAPSROUTE_INLINE void transpose(Vec (&x)[kLanes]) { zip(x); }

// Adds up the lanes that are a multiple of `distance` apart.
template <int distance> CAPSROUTE_INLINE Vec fold_lanes(Vec x) {
  if constexpr (distance >= kLanes) return x;
  else return fold_lanes<2 * distance>(x + shuffle<Exchange<distance>>(x, x));
}

CAPSROUTE_INLINE float sum_lanes(Vec x) { return fold_lanes<1>(x)[0]; }

// The sums of four vectors' lanes, side by side.
CAPSROUTE_INLINE Quad sum_lanes(const Vec (&x)[4]) {
  const Vec sums = fold_lanes<4>(add_pairs(add_pairs(x[0], x[1]), add_pairs(x[2], x[3])));
  return Quad{sums[0], sums[1], sums[2], sums[3]};
}

template <int distance = 1> CAPSROUTE_INLINE float max_lanes(Vec x) {
  if constexpr (distance >= kLanes) return x[0];
  else return max_lanes<2 * distance>(max(x, shuffle<Exchange<distance>>(x, x)));
}

// exp(x) for x <= 0, as 2^k exp(r) with |r| <= ln(2) / 2 and exp(r) by its Taylor series.
CAPSROUTE_INLINE Vec exp_nonpositive(Vec x) {
  constexpr float kRounder = 12582912.f + 127;  // A sum with it ends in the biased exponent of 2^k.
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vec shifted = x * kLog2E + kRounder;
  const Vec k = shifted - kRounder;
  const Vec r = x - k * kLn2High - k * kLn2Low;
  Vec series = r * (1.f / 5040) + 1.f / 720;
  series = (((series * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
  series = (series * r + 1.f) * r + 1.f;
  const Vec two_to_k = Vec(Bits(shifted) << 23);
  return x < -87.f ? Vec{} : series * two_to_k;
}

// tanh(x) for a correlation: on [-1, 1] this Pade approximant is within 5e-8.
CAPSROUTE_INLINE Vec tanh_of_correlation(Vec x) {
  const Vec square = x * x;
  return x * ((square + 105.f) * square + 945.f) / ((square * 15.f + 420.f) * square + 945.f);
}

inline void fill(float* x, Index count, float value) {
  for (Index i = 0; i < count; i++) x[i] = value;
}

CAPSROUTE_INLINE IntVec lane_numbers() {
  IntVec lanes;
  for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
  return lanes;
}

// Zeros from `count` up to a multiple of kPadding.
CAPSROUTE_INLINE void clear_padding(float* x, Index count) {
  for (Index i = count & -kLanes; i < round_up(count, kPadding); i += kLanes)
    store(x + i, lane_numbers() < int(count - i) ? load(x + i) : Vec{});
}

inline void copy(float* to, const float* from, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(from + i));
}

inline void add(float* to, const float* from, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, load(to + i) + load(from + i));
}

inline void scale(float* x, float factor, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(x + i, load(x + i) * factor);
}

// For rows that are shorter than a vector.
typedef std::uint32_t QuadBits __attribute__((vector_size(16)));
typedef Bfloat16 QuadHalves __attribute__((vector_size(8), aligned(2)));
CAPSROUTE_INLINE Quad load_quad(const float* p) { return *reinterpret_cast<const Quad*>(p); }
CAPSROUTE_INLINE Quad load_quad(const Bfloat16* p) {
  return Quad(__builtin_convertvector(*reinterpret_cast<const QuadHalves*>(p), QuadBits) << 16);
}
CAPSROUTE_INLINE void store_quad(float* p, Quad x) { *reinterpret_cast<Quad*>(p) = x; }
CAPSROUTE_INLINE void store_quad(Bfloat16* p, Quad x) {
  *reinterpret_cast<QuadHalves*>(p) = __builtin_convertvector(to_bfloat16<QuadBits>(x), QuadHalves);
}

#if CAPSROUTE_LANES == 16 && defined(__AVX512BW__)
constexpr bool kHasMasks = true;
CAPSROUTE_INLINE __mmask16 first_lanes(Index count) { return __mmask16((1u << min<Index>(count, kLanes)) - 1); }

// Up to kLanes numbers, and then zeros.
CAPSROUTE_INLINE Vec load_some(const float* p, Index count) {
  return Vec(_mm512_maskz_loadu_ps(first_lanes(count), p));
}
CAPSROUTE_INLINE Vec load_some(const Bfloat16* p, Index count) {
  return Vec(Bits(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(count), p))) << 16);
}

CAPSROUTE_INLINE void store_some(float* p, Vec x, Index count) { _mm512_mask_storeu_ps(p, first_lanes(count), x); }
CAPSROUTE_INLINE void store_some(Bfloat16* p, Vec x, Index count) {
  _mm256_mask_storeu_epi16(p, first_lanes(count), __m256i(to_halves(x)));
}
#else
constexpr bool kHasMasks = false;

template <class Real> CAPSROUTE_NOINLINE Vec load_some(const Real* p, Index count) {
  if (count >= kLanes) return load(p);
  Vec x{};
  for (Index i = 0; i < count; i++) x[i] = to_float(p[i]);
  return x;
}

template <class Real> CAPSROUTE_NOINLINE void store_some(Real* p, Vec x, Index count) {
  for (Index i = 0; i < min<Index>(count, kLanes); i++) store_one(p + i, x[i]);
}
#endif

// The last vector may overlap the one before it.
template <class To, class From> CAPSROUTE_INLINE void convert(To* to, const From* from, Index count, float factor = 1) {
  if (count >= kLanes) {
    for (Index i = 0; i < count - kLanes; i += kLanes) store(to + i, factor * load(from + i));
    store(to + count - kLanes, factor * load(from + count - kLanes));
  } else if (kHasMasks) {
    store_some(to, factor * load_some(from, count), count);
  } else if (count >= 4) {
    for (Index i = 0; i < count - 4; i += 4) store_quad(to + i, factor * load_quad(from + i));
    store_quad(to + count - 4, factor * load_quad(from + count - 4));
  } else {
    CAPSROUTE_UNROLL for (int i = 0; i < 3; i++) {
      if (i < count) store_one(to + i, factor * to_float(from[i]));
    }
  }
}

// To floats, with zeros up to a multiple of kPadding.
template <class Real> CAPSROUTE_INLINE void widen(float* to, const Real* from, Index count) {
  if (kHasMasks) {
    Index i = 0;
    for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
    if (i < count) store(to + i, load_some(from + i, count - i));
    return;
  }
  if (count % kPadding) {
    CAPSROUTE_UNROLL for (int i = 0; i < kPadding; i += kLanes) store(to + (count & -kPadding) + i, Vec{});
  }
  convert(to, from, count);
}

inline float sum(const float* x, Index count) {
  Vec sums{};
  for (Index i = 0; i < count; i += kLanes) sums += load(x + i);
  return sum_lanes(sums);
}

inline float dot(const float* a, const float* b, Index count) {
  Vec sums{};
  for (Index i = 0; i < count; i += kLanes) sums += load(a + i) * load(b + i);
  return sum_lanes(sums);
}

}  // namespace capsroute::CAPSROUTE_ISA
