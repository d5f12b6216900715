// What a lane of a product's operand holds: one term in float32, or two in bfloat16.
// Of `terms` terms, lane k then holds number k and number k + lanes_for(terms).
#pragma once

#include "vector.h"

namespace capsroute::CAPSROUTE_ISA {

#ifndef CAPSROUTE_BFLOAT16
constexpr bool kPairsTerms = false;
CAPSROUTE_INLINE Vec pair(Vec x, Vec) { return x; }
CAPSROUTE_INLINE Vec multiply_add(Vec x, Vec y, Vec sum) { return sum + x * y; }
#elif defined(__AVX512BF16__)
constexpr bool kPairsTerms = true;

CAPSROUTE_INLINE Vec pair(Vec x, Vec y) {
  typedef std::int16_t Halves __attribute__((vector_size(64)));
  const Halves in_turn = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                          8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return Vec(_mm512_permutexvar_epi16(__m512i(in_turn), __m512i(_mm512_cvtne2ps_pbh(y, x))));
}

CAPSROUTE_INLINE Vec multiply_add(Vec x, Vec y, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(y)); }
#else  // The tests' emulation of those instructions.
constexpr bool kPairsTerms = true;

CAPSROUTE_INLINE Vec pair(Vec x, Vec y) { return Vec(to_bfloat16<Bits>(x) | to_bfloat16<Bits>(y) << 16); }

CAPSROUTE_INLINE Vec multiply_add(Vec x, Vec y, Vec sum) {
  sum += Vec(Bits(x) & 0xffff0000) * Vec(Bits(y) & 0xffff0000);
  return sum + Vec(Bits(x) << 16) * Vec(Bits(y) << 16);
}
#endif

constexpr Index lanes_for(Index terms) { return kPairsTerms ? (terms + 1) / 2 : terms; }

// x as a product sees it.
CAPSROUTE_INLINE Vec as_multiplied(Vec x) { return kPairsTerms ? Vec(Bits(pair(x, x)) << 16) : x; }

// No arithmetic may touch a pair, which read as a float can be a denormal.
CAPSROUTE_INLINE Vec broadcast(const float* lane) {
  if constexpr (!kPairsTerms) return splat(*lane);
  std::uint32_t bits;
  __builtin_memcpy(&bits, lane, 4);
  return Vec(bits + Bits{});
}

// Lane k of several columns, from term(k), which gives those columns of one term.
template <class Term> CAPSROUTE_INLINE Vec lane_of(Term term, Index k, Index terms) {
  if constexpr (!kPairsTerms) return term(k);
  const Index partner = k + lanes_for(terms);
  return pair(term(k), partner < terms ? term(partner) : Vec{});
}

// The lanes of a row that holds its terms side by side, padded with zeros to whole vectors.
template <class Real> void pair_row(float* lanes, const Real* row, Index terms) {
  const Index half = lanes_for(terms);
  for (Index k = 0; k < half; k += kLanes)
    store(lanes + k, pair(load_some(row + k, half - k), load_some(row + half + k, terms - half - k)));
}

}  // namespace capsroute::CAPSROUTE_ISA
