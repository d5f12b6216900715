// Moves numbers between a tensor of any strides and vectors whose lanes are samples.
#pragma once

#include "../simd/transpose.h"

namespace capsroute::CAPSROUTE_ISA::agreement {

constexpr Index kMostTiles = 8;

// Of a tensor [samples, I, J, D]. A sample is one of `places` places of a picture.
struct Layout {
  Index I, J, D;
  Index sample_stride, input_stride, output_stride, feature_stride;
  Index places = 1, place_stride = 0;

  static Layout dense(Index size) { return {1, 1, size, size, 0, 0, 1}; }
  Index size() const { return I * J * D; }
  bool has_samples_last() const { return (places > 1 ? place_stride : sample_stride) == 1; }
};

// `count` samples of a tensor, as tiles of kLanes. Each tile has `size` vectors, in the order (i, j, d).
class Lanes {
 public:
  Lanes(const Layout& at, Index first, Index count) : at(at), count(count), tiles(ceil_div(count, kLanes)) {
    Index picture = first / at.places, place = first % at.places;
    for (Index n = 0; n < tiles * kLanes; n++) {  // Lanes past the last sample repeat it.
      offsets[n] = n < count ? picture * at.sample_stride + place * at.place_stride : offsets[n - 1];
      if (++place == at.places) place = 0, picture++;
    }
    for (Index tile = 0; tile < tiles; tile++) {
      const Index* lanes = offsets + tile * kLanes;
      Index& run = side_by_side[tile] = 1;
      while (at.has_samples_last() && run < kLanes && lanes[run] == lanes[0] + run) run++;
    }
  }

  void read(Vec* to, const void* from, bool is_bfloat16 = false) const {
    with_numbers(from, is_bfloat16, [&](const auto* numbers) { gather(to, numbers); });
  }

  void write(void* to, bool is_bfloat16, const Vec* from) const {
    with_numbers(to, is_bfloat16, [&](auto* numbers) { scatter(numbers, from); });
  }

 private:
  template <class Real> void gather(Vec* to, const Real* from) const {
    // A last tile that is not full may also be read as vectors, up to the last number of the tensor.
    const Index rest = count % kLanes;
    const bool with_last = rest > 1 && side_by_side[tiles - 1] == rest;
    const Index last = offsets[count - 1] + (at.I - 1) * at.input_stride + (at.J - 1) * at.output_stride +
                       (at.D - 1) * at.feature_stride;
    const Index ahead = 24 * (at.D > 1 ? at.feature_stride : at.J > 1 ? at.output_stride : at.input_stride);
    for_vectors(with_last, [=](Index k, Index offset) {
      __builtin_prefetch(from + offset + ahead, 0, 2);  // Rows a power of two apart would share one set of L1.
      to[k] = __builtin_expect(offset + kLanes - 1 <= last, 1) ? load(from + offset) : load_some(from + offset, rest);
    });
    for_runs(with_last, [&](Index k, Index offset, Index size, const Index* lanes, Index present) {
      if (is_dense(size))
        return read_dense({reinterpret_cast<float*>(to + k), kLanes}, from + offset + lanes[0], present, size);
      for (Index d = 0; d < size && size < kLanes; d++)
        for (Index b = 0; b < kLanes; b++) to[k + d][b] = to_float(from[offset + lanes[b] + d]);
      for (Index next = 0; next < size && size >= kLanes; next += kLanes) {
        const Index start = min(next, size - kLanes);
        Vec block[kLanes];
        CAPSROUTE_UNROLL for (int b = 0; b < kLanes; b++) block[b] = load(from + offset + lanes[b] + start);
        transpose(block);
        CAPSROUTE_UNROLL for (int d = 0; d < kLanes; d++) to[k + start + d] = block[d];
      }
    });
  }

  template <class Real> void scatter(Real* to, const Vec* from) const {
    for_vectors(false, [&](Index k, Index offset) { store(to + offset, from[k]); });
    for_runs(false, [&](Index k, Index offset, Index size, const Index* lanes, Index present) {
      if (is_dense(size))
        return write_dense(to + offset + lanes[0], {reinterpret_cast<const float*>(from + k), kLanes}, present, size);
      for (Index b = 0; b < present && size < kLanes; b++)
        for (Index d = 0; d < size; d++) store_one(to + offset + lanes[b] + d, from[k + d][b]);
      for (Index next = 0; next < size && size >= kLanes; next += kLanes) {
        const Index start = min(next, size - kLanes);
        Vec block[kLanes];
        CAPSROUTE_UNROLL for (int d = 0; d < kLanes; d++) block[d] = from[k + start + d];
        transpose(block);
        CAPSROUTE_UNROLL for (int b = 0; b < kLanes; b++) {
          if (b < present) store(to + offset + lanes[b] + start, block[b]);
        }
      }
    });
  }

  // Whether the samples' runs of that size are narrow, and lie side by side.
  bool is_dense(Index size) const { return 2 * size <= kLanes && at.places == 1 && at.sample_stride == size; }

  bool is_vector(Index tile, bool with_last) const {
    return side_by_side[tile] == kLanes || (with_last && tile == tiles - 1);
  }

  // Calls body(vector, offset). The tiles come innermost, so that each cache line is used whole at once.
  template <class Body> void for_vectors(bool with_last, Body body) const {
    if (!at.has_samples_last()) return;
    const Layout at = this->at;
    Index starts[kMostTiles], places[kMostTiles], listed = 0;
    for (Index tile = 0; tile < tiles; tile++)
      if (is_vector(tile, with_last)) starts[listed] = offsets[tile * kLanes], places[listed++] = tile * at.size();
    const auto run = [&](auto count) {
      for (Index i = 0, k = 0; i < at.I; i++) {
        for (Index j = 0; j < at.J; j++) {
          Index offset = i * at.input_stride + j * at.output_stride;
          for (Index d = 0; d < at.D; d++, k++, offset += at.feature_stride)
            for (Index n = 0; n < count; n++) body(places[n] + k, starts[n] + offset);
        }
      }
    };
    if (listed == 1) run(Width<1>{});
    else if (listed) run(listed);
  }

  // Calls body(first vector, offset, size, the lanes' offsets, how many are samples) for each run of a
  // sample's numbers that lie side by side.
  template <class Body> void for_runs(bool with_last, Body body) const {
    const bool has_vote = at.feature_stride == 1 || at.D == 1;
    const bool has_input = has_vote && (at.output_stride == at.D || at.J == 1);
    const bool has_all = has_input && (at.input_stride == at.J * at.D || at.I == 1);
    const Index size = has_all ? at.size() : has_input ? at.J * at.D : has_vote ? at.D : 1;
    for (Index tile = 0; tile < tiles; tile++)
      for (Index i = 0, k = tile * at.size(); i < (has_all ? 1 : at.I) && !is_vector(tile, with_last); i++)
        for (Index j = 0; j < (has_input ? 1 : at.J); j++)
          for (Index d = 0; d < (has_vote ? 1 : at.D); d++, k += size)
            body(k, i * at.input_stride + j * at.output_stride + d * at.feature_stride, size, offsets + tile * kLanes,
                 min<Index>(kLanes, count - tile * kLanes));
  }

  const Layout at;
  const Index count, tiles;
  Index offsets[kMostTiles * kLanes];
  Index side_by_side[kMostTiles];  // how many of a tile's first lanes
};

}  // namespace capsroute::CAPSROUTE_ISA::agreement
