// IEEE half precision, which only the sums of a single iteration read as it is.
#pragma once

#include "vector.h"

namespace capsroute::CAPSROUTE_ISA {

struct Float16 {
  std::uint16_t bits;
};

constexpr std::uint32_t kRebias = (127 - 15) << 23;  // between the two formats' exponents

CAPSROUTE_INLINE Vec from_float16(Halves x) {
#if CAPSROUTE_LANES == 16 && defined(__AVX512F__)
  return Vec(_mm512_maskz_cvtph_ps(0xffff, __m256i(x)));
#elif CAPSROUTE_LANES == 8 && defined(__F16C__)
  return Vec(_mm256_cvtph_ps(__m128i(x)));
#else
  const Bits all = __builtin_convertvector(x, Bits), size = all & 0x7fff, normal = (size << 13) + kRebias;
  const Bits denormal = Bits(__builtin_convertvector(IntVec(size), Vec) * 0x1p-24f);
  return Vec((size < 0x400 ? denormal : size < 0x7c00 ? normal : normal + kRebias) | all >> 15 << 31);
#endif
}

// The nearest, with ties to even.
CAPSROUTE_INLINE Halves to_float16(Vec x) {
#if CAPSROUTE_LANES == 16 && defined(__AVX512F__)
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif CAPSROUTE_LANES == 8 && defined(__F16C__)
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Bits size = Bits(x) & 0x7fffffff, normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits denormal = Bits(Vec(size) + 0.5f) - Bits(splat(0.5f));  // The last bit of 0.5 is worth 2^-24.
  const Bits beyond = 0x7c00 | (Bits(x != x) & 0x200);
  const Bits nearest = Vec(size) < 0x1p-14f ? denormal : Vec(size) < 0x1p16f ? normal : beyond;
  return __builtin_convertvector(nearest | Bits(x) >> 31 << 15, Halves);
#endif
}

CAPSROUTE_INLINE Vec load(const Float16* p) { return from_float16(*reinterpret_cast<const Halves*>(p)); }
CAPSROUTE_INLINE void store(Float16* p, Vec x) { *reinterpret_cast<Halves*>(p) = to_float16(x); }
CAPSROUTE_INLINE float to_float(Float16 x) { return from_float16(Halves{x.bits})[0]; }
CAPSROUTE_INLINE void store_one(Float16* p, float x) { p->bits = to_float16(splat(x))[0]; }

#if CAPSROUTE_LANES == 16 && defined(__AVX512BW__)
CAPSROUTE_INLINE Vec load_some(const Float16* p, Index count) {
  return from_float16(Halves(_mm256_maskz_loadu_epi16(first_lanes(count), p)));
}
CAPSROUTE_INLINE void store_some(Float16* p, Vec x, Index count) {
  _mm256_mask_storeu_epi16(p, first_lanes(count), __m256i(to_float16(x)));
}
#endif

CAPSROUTE_INLINE Quad load_quad(const Float16* p) {
  const Vec x = from_float16(Halves{p[0].bits, p[1].bits, p[2].bits, p[3].bits});
  return Quad{x[0], x[1], x[2], x[3]};
}

CAPSROUTE_INLINE void store_quad(Float16* p, Quad x) {
  const Halves nearest = to_float16(Vec{x[0], x[1], x[2], x[3]});
  __builtin_memcpy(p, &nearest, 4 * sizeof(*p));
}

template <class Body> CAPSROUTE_INLINE void with_numbers(const void* x, bool is_bfloat16, bool is_float16, Body body) {
  is_float16 ? body(static_cast<Float16*>(const_cast<void*>(x))) : with_numbers(x, is_bfloat16, body);
}

}  // namespace capsroute::CAPSROUTE_ISA
