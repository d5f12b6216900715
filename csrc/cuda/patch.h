// A patch is 16 rows by 32 columns in a warp's registers, and the two products that make one.
//
// Lane 4 g + t holds rows g and g + 8 and columns 8 t to 8 t + 7, so every access is 16 bytes.
// The tensor cores want other columns in each lane, but a sum may take its terms in any order, and
// a product its columns, as long as both operands agree. So the right operand goes from its
// rows straight into fragments, and only the tokens' vectors are rearranged in shared memory.
#pragma once

#ifdef CAPSROUTE_HOST_TWIN
#include CAPSROUTE_HOST_TWIN
#else
#include "device.h"
#endif

// Over a lane's two rows h and eight columns e.
#define CAPSROUTE_EACH_ROW(h) CAPSROUTE_UNROLL() for (int h = 0; h < 2; h++)
#define CAPSROUTE_EACH_COLUMN(e) CAPSROUTE_UNROLL() for (int e = 0; e < 8; e++)
#define CAPSROUTE_EACH(h, e) \
  CAPSROUTE_EACH_ROW(h)      \
    CAPSROUTE_EACH_COLUMN(e)

namespace capsroute::gpu {

constexpr int kColumns = 32;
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

template <class Real> CAPSROUTE_DEVICE Eight unpack_eight(uint4 packed) {
  const unsigned pairs[4] = {packed.x, packed.y, packed.z, packed.w};
  Eight x;
  CAPSROUTE_EACH_COLUMN(e) x[e] = Real::unpack(Bits(pairs[e / 2] >> e % 2 * 16));
  return x;
}

template <class Real> CAPSROUTE_DEVICE Eight load_eight(const Bits* from) {
  return unpack_eight<Real>(*reinterpret_cast<const uint4*>(from));
}

template <class Real> CAPSROUTE_DEVICE Eight load_eight(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

template <class Real> CAPSROUTE_DEVICE uint4 pack_eight(const Eight& x) {
  return {Real::pack(x[0], x[1]), Real::pack(x[2], x[3]), Real::pack(x[4], x[5]), Real::pack(x[6], x[7])};
}

template <class Real> CAPSROUTE_DEVICE float rounded(float x) { return Real::unpack(Bits(Real::pack(x, 0))); }

template <class Real> CAPSROUTE_DEVICE void store_eight(Bits* to, const Eight& x) {
  store_at_once(to, pack_eight<Real>(x));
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

  CAPSROUTE_DEVICE Slab from(int row, int column) const {
    return {first + row * stride + column, stride, present >> row};
  }

  template <class Vector, int count> CAPSROUTE_DEVICE void load_rows(Vector (&rows)[count]) const {
    const Bits* row = first;
    CAPSROUTE_UNROLL()
    for (int n = 0; n < count; n++, row += stride) rows[n] = present >> n & 1 ? read_only<Vector>(row) : Vector{};
  }
};

// A patch as the left factor of a product: this lane's registers for two instructions of 16 terms.
struct Fragments {
  uint4 first, second;

  // From eight terms of each of the rows g and g + 8.
  static CAPSROUTE_DEVICE Fragments of(uint4 top, uint4 bottom) {
    return {{top.x, bottom.x, top.y, bottom.y}, {top.z, bottom.z, top.w, bottom.w}};
  }
};

// 16 rows in shared memory. Each lane reads just what the same lane of another warp has written.
template <int width> struct Operand {
  uint4 registers[width / kColumns][2][32];

  template <class Real> CAPSROUTE_DEVICE void put(const Patch& x) {
    const auto [first, second] = Fragments::of(pack_eight<Real>(x[0]), pack_eight<Real>(x[1]));
    registers[warp()][0][lane()] = first, registers[warp()][1][lane()] = second;
  }

  // The 32 columns of warp w.
  CAPSROUTE_DEVICE Fragments operator[](int w) const { return {registers[w][0][lane()], registers[w][1][lane()]}; }
};

// c += a b over 32 terms. Of these, b[n] holds this lane's eight for the result's column 4 g + n.
template <class Real> CAPSROUTE_DEVICE void add_32_terms(Patch& c, const Fragments& a, const uint4 (&b)[4]) {
  CAPSROUTE_UNROLL()
  for (int n = 0; n < 4; n++) Real::mma(c[0][n], c[0][n + 4], c[1][n], c[1][n + 4], a.first, {b[n].x, b[n].y});
  CAPSROUTE_UNROLL()
  for (int n = 0; n < 4; n++) Real::mma(c[0][n], c[0][n + 4], c[1][n], c[1][n + 4], a.second, {b[n].z, b[n].w});
}

// c[i] += a(i) b^T, for operands a(i) and a slab b whose rows are `width` long.
// `depth` steps are unrolled, so that their loads are in flight together.
template <class Real, int width, int depth, int count, class Operands, class AnySlab>
CAPSROUTE_DEVICE void add_dot_products(Patch (&c)[count], Operands a, const AnySlab& b) {
  AnySlab mine = b.from(lane() / 4 * 4, my_column());
  CAPSROUTE_UNROLL(depth) for (int w = 0; w < width / kColumns; w++, mine = mine.from(0, kColumns)) {
    uint4 rows[4];
    mine.load_rows(rows);
    CAPSROUTE_UNROLL() for (int i = 0; i < count; i++) add_32_terms<Real>(c[i], a(i)[w], rows);
  }
}

// 32 columns of a slab. A lane loads four columns of eight rows, and transposes them.
struct Columns {
  uint2 rows[8];

  template <class AnySlab> CAPSROUTE_DEVICE void load(const AnySlab& slab, int my_first_row, int first_column) {
    slab.from(my_first_row, first_column + lane() / 4 * 4).load_rows(rows);
  }

  // This lane's eight terms of column 4 g + n.
  CAPSROUTE_DEVICE uint4 operator[](int n) const {
    const auto pair = [&](int k) {
      const unsigned a = n < 2 ? rows[k].x : rows[k].y, b = n < 2 ? rows[k + 1].x : rows[k + 1].y;
      return n % 2 ? high_halves(a, b) : low_halves(a, b);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }
};

// c[i] += a(i) b over the terms from `begin` to `end`, for this warp's 32 columns of b, whose rows
// from k on are slab_from(k). `depth` slabs are loaded before the first is used, to hide their latency.
template <class Real, int depth, int count, class Operands, class Slabs>
CAPSROUTE_DEVICE void add_weighted_rows(Patch (&c)[count], Operands a, int begin, int end, Slabs slab_from) {
  CAPSROUTE_UNROLL(1) for (int w = begin / kColumns; w * kColumns < end; w += depth) {
    Columns b[depth];
    CAPSROUTE_UNROLL()
    for (int d = 0; d < depth; d++) b[d].load(slab_from((w + d) * kColumns), my_column(), warp() * kColumns);
    CAPSROUTE_UNROLL()
    for (int d = 0; d < depth; d++) {
      CAPSROUTE_UNROLL()
      for (int i = 0; i < count; i++) {
        if ((w + d) * kColumns < end) add_32_terms<Real>(c[i], a(i)[w + d], {b[d][0], b[d][1], b[d][2], b[d][3]});
      }
    }
  }
}

}  // namespace capsroute::gpu
