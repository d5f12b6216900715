// Between a call's tensors and a kernel, which wants float32, padded widths, and room for partial sums.
// Only what differs is copied, into the workspace. Most kernels convert their inputs and result a sample at a time.
// A kernel adds to zeros for these: d_bias for each sample (`across_samples` has one for each kPadding samples),
// d_input_weights, and a shared d_weight for each of min(threads, B) workers. It has d_logits for each sample, and
// only `per_pair` or a mask leaves any of them unwritten.
#pragma once

#include "../staged.h"

namespace capsroute::CAPSROUTE_ISA::agreement {

// What a kernel is given, and what it wants.
struct Needs {
  Index (*workspace)(const Agreement&);
  void (*run)(const Agreement&);
  Index padding;                                         // of D and K
  bool has_pairs, has_lanes;                             // whether it is per_pair, or across_samples
  bool (*takes_own_weight)(const Agreement&) = nullptr;  // If so, W and d_W are left as they are.
};

class Staging {
 public:
  Staging(const Agreement& given, const Needs& needs, Arena& arena) : x(given), arena(arena) {
    const Index B = x.B, I = x.I, J = x.J, D = x.output_features = x.D, K = x.features = x.K;
    x.D = round_up(D, needs.padding);
    x.K = round_up(K, needs.padding);
    x.weight_stride = x.weight_stride ? x.D * x.K : 0;
    const Index matrices = needs.has_pairs ? I * J : x.weight_stride ? J : 1;
    const auto flat = [](bool is_bfloat16, Index size) {
      return Staged{nullptr, is_bfloat16, 1, 1, size, 1, size, 1, nullptr};
    };
    const auto rows = [&](bool is_bfloat16, Index count) {
      return Staged{nullptr, is_bfloat16, 1, count, D, count, x.D, 1, nullptr};
    };

    const Staged weight{nullptr, x.has_bfloat16_weight, matrices, D, K, x.D, x.K, 1, nullptr};
    if (!needs.takes_own_weight || !needs.takes_own_weight(x))
      both(x.weight, x.d_weight, weight, needs.has_pairs ? 0 : min<Index>(x.threads, B));
    if (needs.has_pairs || x.mask || !x.logit_stride) {  // Else the kernel converts them a sample at a time.
      const Staged logits = flat(x.has_bfloat16_logits, (x.logit_stride ? B : 1) * I * J);
      both(x.logits, x.d_logits, logits, x.logit_stride ? 1 : B, needs.has_pairs || x.mask);
      x.has_bfloat16_logits = false;
    }
    both(x.input_weights, x.d_input_weights, flat(false, B * I), 1);
    both(x.bias, x.d_bias, rows(false, J), needs.has_lanes ? ceil_div(B, kPadding) : B);
    if (!needs.has_pairs) return;
    both(x.d_out, x.out, rows(x.has_bfloat16_result, B * J), 0);
    both(x.inputs, x.d_inputs, flat(x.has_bfloat16_inputs, B * I * K), 0);
    if (x.sums) return;
    x.sums = arena.take<float>(B * x.iterations * J * x.D);
    x.normalizers = arena.take<float>(B * x.iterations * J * 2);
  }

  void run(const Needs& needs) {
    for (int n = 0; n < reads; n++) read[n].read(x.threads);
    for (int n = 0; n < sums; n++) {
      in_splits(zeros[n].size, zeros[n].size > 1 << 16 ? x.threads : 1,
                [&](Index first, Index count, Index) { fill(zeros[n].first + first, count, 0); });
    }
    x.workspace = arena.take<char>(0);
    needs.run(x);
    for (int n = 0; n < writes; n++) written[n].write(x.threads);
  }

  Agreement x;

 private:
  // A tensor that is read, and one of its shape that is written: as so many sums from 0, or else outright.
  void both(const float*& from, float*& to, Staged like, Index parts, bool needs_zeros = true) {
    like.given = const_cast<float*>(from);
    if (like.given && like.differs()) {
      like.copy = arena.take<float>(like.size() + kPadding);
      read[reads++] = like;
      if (like.copy) from = like.copy;
    }
    like.given = to;
    like.parts = max<Index>(parts, 1);
    if (like.given && like.differs()) {
      like.copy = arena.take<float>(like.parts * like.size());
      written[writes++] = like;
      if (like.copy) to = like.copy;
    }
    if (to && parts && needs_zeros) zeros[sums++] = {to, parts * like.size()};
  }

  Arena& arena;
  Staged read[6], written[6];
  struct {
    float* first;
    Index size;
  } zeros[4];
  int reads = 0, writes = 0, sums = 0;
};

template <const Needs& needs> Index workspace(const Agreement& given) {
  Arena arena;
  const Staging staging(given, needs, arena);
  return arena.bytes + needs.workspace(staging.x);
}

template <const Needs& needs> void run(const Agreement& given) {
  Arena arena(given.workspace);
  Staging(given, needs, arena).run(needs);
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement
