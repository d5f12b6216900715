// v = s |s| / (k + |s|^2), and its gradient. With k = 0 it is the unit vector of s, or 0.
#pragma once

#include "../simd/vector.h"

namespace capsroute::CAPSROUTE_ISA::agreement {

inline float square_root(float x) { return __builtin_sqrtf(x); }

CAPSROUTE_INLINE Vec square_root(Vec x) {
  CAPSROUTE_UNROLL for (int lane = 0; lane < kLanes; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

// Of one capsule, or of one in each lane.
template <class Real> CAPSROUTE_INLINE Real squash_factor(Real squares, float k) {
  return squares == 0 ? Real{} : square_root(squares) / (k + squares);
}

// d_s = squash_factor d_v + this s, given s . d_v.
template <class Real> CAPSROUTE_INLINE Real squash_slope(Real squares, Real s_dot_d_v, float k) {
  const Real inverse = 1 / (k + squares);
  return squares == 0 ? Real{} : s_dot_d_v / square_root(squares) * inverse * (k - squares) * inverse;
}

inline void add_squashed(float* to, const float* s, Index D, float k) {
  const float factor = squash_factor(dot(s, s, D), k);
  for (Index d = 0; d < D; d += kLanes) store(to + d, load(to + d) + factor * load(s + d));
}

inline void squash_backward(float* d_s, const float* s, const float* d_v, Index D, float k) {
  const float squares = dot(s, s, D), factor = squash_factor(squares, k);
  const float slope = squash_slope(squares, dot(s, d_v, D), k);
  for (Index d = 0; d < D; d += kLanes) store(d_s + d, factor * load(d_v + d) + slope * load(s + d));
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement
