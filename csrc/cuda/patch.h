// A patch is 16 rows by 32 columns in a warp's registers, and the two products that make one.
//
// Lane 4 g + t holds rows g and g + 8 and columns 8 t to 8 t + 7, so every access is 16 bytes.
// The tensor cores want other columns in each lane, but a sum may take its terms in any order, and
// a product its columns, as long as both operands agree. So the right operand goes from global
// memory straight into fragments, and only the tokens' vectors pass through shared memory.
#pragma once

#ifdef CAPSROUTE_HOST_TWIN
#include CAPSROUTE_HOST_TWIN
#else
#include "device.h"
#endif

// Over a lane's two rows h and eight columns e.
#define CAPSROUTE_EACH_ROW(h) CAPSROUTE_UNROLL() for (int h = 0; h < 2; h++)
#define CAPSROUTE_EACH_COLUMN(e) CAPSROUTE_UNROLL() for (int e = 0; e < 8; e++)
#define CAPSROUTE_EACH(h, e) CAPSROUTE_EACH_ROW(h) CAPSROUTE_EACH_COLUMN(e)

namespace capsroute::gpu {

constexpr int kRows = 16, kColumns = 32;
constexpr unsigned kAllRows = 0xffffffff;

CAPSROUTE_DEVICE int lane() { return thread_index() % 32; }
CAPSROUTE_DEVICE int warp() { return thread_index() / 32; }
CAPSROUTE_DEVICE int my_row(int h) { return lane() / 4 + 8 * h; }
CAPSROUTE_DEVICE int my_column() { return lane() % 4 * 8; }

// A lane's eight columns of one row.
struct Eight {
  float x[8];
  CAPSROUTE_DEVICE float& operator[](int e) { return x[e]; }
  CAPSROUTE_DEVICE float operator[](int e) const { return x[e]; }
};

struct Patch {
  Eight rows[2];
  CAPSROUTE_DEVICE Eight& operator[](int h) { return rows[h]; }
  CAPSROUTE_DEVICE const Eight& operator[](int h) const { return rows[h]; }
};

template <class Real> CAPSROUTE_DEVICE Eight load_eight(const Bits* from) {
  const uint4 packed = *reinterpret_cast<const uint4*>(from);
  const unsigned pairs[4] = {packed.x, packed.y, packed.z, packed.w};
  Eight x;
  CAPSROUTE_EACH_COLUMN(e) x[e] = Real::unpack(Bits(pairs[e / 2] >> e % 2 * 16));
  return x;
}

template <class Real> CAPSROUTE_DEVICE Eight load_eight(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

template <class Real> CAPSROUTE_DEVICE void store_eight(Bits* to, const Eight& x) {
  *reinterpret_cast<uint4*>(to) = {Real::pack(x[0], x[1]), Real::pack(x[2], x[3]),
                                   Real::pack(x[4], x[5]), Real::pack(x[6], x[7])};
}

template <class Real> CAPSROUTE_DEVICE void store_eight(float* to, const Eight& x) {
  reinterpret_cast<float4*>(to)[0] = {x[0], x[1], x[2], x[3]};
  reinterpret_cast<float4*>(to)[1] = {x[4], x[5], x[6], x[7]};
}

// 32 rows of a matrix in global memory. Those without a bit in `present` count as 0, unread.
struct Slab {
  const Bits* first;
  Index stride;
  unsigned present;

  template <class Vector> CAPSROUTE_DEVICE Vector load(int row, int column) const {
    return present >> row & 1 ? *reinterpret_cast<const Vector*>(first + row * stride + column) : Vector{};
  }
};

// c[i] += a_i b, over the 32 columns of `a` from `column` on; a_i is the i-th 16 rows of `a`.
// b[n] is this lane's eight terms of the result's column 4 g + n.
template <class Real, int count, int stride>
CAPSROUTE_DEVICE void add_32_terms(Patch (&c)[count], const Bits (*a)[stride], int column,
                                   const uint4 (&b)[4]) {
  CAPSROUTE_UNROLL() for (int i = 0; i < count; i++) {
    const uint4 top = *reinterpret_cast<const uint4*>(&a[i * kRows + my_row(0)][column + my_column()]);
    const uint4 bottom = *reinterpret_cast<const uint4*>(&a[i * kRows + my_row(1)][column + my_column()]);
    CAPSROUTE_UNROLL() for (int n = 0; n < 4; n++) {
      float &c0 = c[i][0][n], &c1 = c[i][0][n + 4], &c2 = c[i][1][n], &c3 = c[i][1][n + 4];
      Real::mma(c0, c1, c2, c3, {top.x, bottom.x, top.y, bottom.y}, {b[n].x, b[n].y});
      Real::mma(c0, c1, c2, c3, {top.z, bottom.z, top.w, bottom.w}, {b[n].z, b[n].w});
    }
  }
}

// c += a b^T, where the rows of both are `width` long.
template <class Real, int width, int count, int stride>
CAPSROUTE_DEVICE void add_dot_products(Patch (&c)[count], const Bits (*a)[stride], const Slab& b) {
  CAPSROUTE_UNROLL(2) for (int k = 0; k < width; k += kColumns) {
    uint4 fragments[4];
    CAPSROUTE_UNROLL() for (int n = 0; n < 4; n++)
      fragments[n] = b.load<uint4>(lane() / 4 * 4 + n, k + my_column());
    add_32_terms<Real>(c, a, k, fragments);
  }
}

template <unsigned (*halves)(unsigned, unsigned)>
CAPSROUTE_DEVICE uint4 gather(const unsigned (&x)[8]) {
  return {halves(x[0], x[1]), halves(x[2], x[3]), halves(x[4], x[5]), halves(x[6], x[7])};
}

// c += a b, for the 32 columns of `a` from `column` on, and this warp's 32 columns of b.
template <class Real, int count, int stride>
CAPSROUTE_DEVICE void add_weighted_rows(Patch (&c)[count], const Bits (*a)[stride], int column,
                                        const Slab& b) {
  unsigned left[8], right[8];  // two pairs of columns of eight rows, which the fragments transpose
  CAPSROUTE_EACH_COLUMN(k) {
    const uint2 four = b.load<uint2>(my_column() + k, warp() * kColumns + lane() / 4 * 4);
    left[k] = four.x, right[k] = four.y;
  }
  const uint4 fragments[4] = {gather<low_halves>(left), gather<high_halves>(left),
                              gather<low_halves>(right), gather<high_halves>(right)};
  add_32_terms<Real>(c, a, column, fragments);
}

}  // namespace capsroute::gpu
