// v = s |s| / (k + |s|^2), and its gradient.
#pragma once

#include "../simd/vector.h"

namespace capsroute::CAPSROUTE_ISA::agreement {

inline float squash_factor(float squares, float k) { return __builtin_sqrtf(squares) / (k + squares); }

// d_s = squash_factor d_v + this s, given s . d_v.
inline float squash_slope(float squares, float s_dot_d_v, float k) {
  const float inverse = 1 / (k + squares);
  return squares == 0 ? 0 : s_dot_d_v / __builtin_sqrtf(squares) * inverse * (k - squares) * inverse;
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
