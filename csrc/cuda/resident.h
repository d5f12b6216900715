// Capsules that stay in shared memory through all iterations.
#pragma once

#include "patch.h"

namespace capsroute::gpu {

// A slab in shared memory, where absent rows hold zeros. Its 16-byte units are swizzled.
//
// The lanes that load together must cover all banks. In a dot product they take four units of each
// of the rows n and n + 4; in `Columns`, two units of each of the rows n, n + 8, n + 16 and n + 24.
template <int D> struct SharedSlab {
  static constexpr int kUnits = D / 8, kBytes = kColumns * D * sizeof(Bits);

  Bits* origin;
  int row = 0, column = 0;

  CAPSROUTE_DEVICE SharedSlab from(int rows, int columns) const { return {origin, row + rows, column + columns}; }

  CAPSROUTE_DEVICE Bits* first() const {
    const int swizzle = (row >> 3 << 1) ^ (row & 4);
    return origin + row * D + (column ^ swizzle * 8);
  }

  template <class Vector, int count> CAPSROUTE_DEVICE void load_rows(Vector (&rows)[count]) const {
    CAPSROUTE_UNROLL() for (int n = 0; n < count; n++) rows[n] = read_shared<Vector>(from(n, 0).first());
  }

  // By one warp. The source's first row exists, so it lends an absent row a valid address.
  CAPSROUTE_DEVICE void start_copy(const Slab& source) const {
    const int my_unit = lane() % kUnits;
    CAPSROUTE_UNROLL(4) for (int step = 0; step < kUnits; step++) {
      const int n = step * (32 / kUnits) + lane() / kUnits;
      const bool is_present = source.present >> n & 1;
      copy_async(from(n, my_unit * 8).first(), source.from(is_present ? n : 0, my_unit * 8).first, is_present);
    }
  }
};

// A sample's first slabs.
template <int D> struct Resident {
  int offset;  // in dynamic shared memory. A choice between two pointers would make the loads generic.
  int rows;    // a multiple of 32

  CAPSROUTE_DEVICE SharedSlab<D> from(int first) const {
    return {static_cast<Bits*>(dynamic_shared_memory()) + offset + first * D};
  }
};

}  // namespace capsroute::gpu
