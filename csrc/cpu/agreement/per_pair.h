// A capsule layer with a matrix for each pair, whose votes W_ij u_i are made anew in each pass and
// never leave the cache. A vector's lanes are samples, so every array has a row for each feature
// and a column for each sample of a group. Threads share out the inputs, and with them the weights.
#pragma once

#include "couplings.h"

namespace capsroute::CAPSROUTE_ISA::agreement::per_pair {

constexpr Index kGroup = 128;  // samples
constexpr Index kChunk = 16;   // inputs, whose weights stay in the cache while the group goes by

class Layer {
 public:
  Layer(const Agreement& x, Arena& arena) : x(x), J(x.J), D(x.D), K(x.K), terms(x) {
    const Index width = round_up(min(x.B, kGroup), kPadding), count = x.d_out ? terms.count() : 0;
    // With several splits for each thread, a slow core holds no one up.
    splits = int(max<Index>(1, min<Index>(x.threads * (x.I >= 16 * kChunk * x.threads ? 4 : 1), x.I)));
    s = arena.rows(J * D, width);
    a = arena.rows(J * D, width);
    d_v = arena.rows(J * D, width);
    normalizers = arena.rows(2 * J, width);
    vectors = arena.rows(count * J * D, width);
    weights = {arena.take<float>(x.I * count * J * width), width};
    scratch = arena.take<Scratch>(splits);
    for (int split = 0; split < splits; split++) {
      const Scratch mine{arena.rows(J * D, width),     arena.rows(2 * J, width), arena.take<Vec>(kChunk * K),
                         arena.take<Vec>(J * D),       arena.take<Vec>(J),       arena.take<Vec>(J),
                         arena.rows(K, width),         arena.rows(K, width),     arena.rows(D, width),
                         arena.rows(D, round_up(K, 4))};
      if (scratch) scratch[split] = mine;
    }
  }

  void start(Index sample) {
    first = sample;
    count = min(kGroup, x.B - first);
    width = round_up(count, kPadding);
  }

  void forward() const {
    fill(a.first, J * D * a.stride, 0);
    for (Index r = 0; r < x.iterations; r++) {
      const bool is_even = r == 0 && x.softmax_over_outputs && !x.logits && !x.output_mask && !x.input_weights;
      pass([&](const Scratch& mine, Index begin, Index end, Index column) {
        if (is_even) return add_evenly(mine, begin, end, column);
        for (Index i = begin; i < end; i++) add_input(mine, r, i, column);
      });
      combine_splits();
      for (Index j = 0; j < J; j++) {
        for (Index b = 0; b < count; b++) {
          for (Index row = j * D; row < (j + 1) * D && has_bias(j, b); row++) s(row)[b] += x.bias[row];
          const float factor = squash_factor(column_dot(s, s, j, b), x.squash_constant);
          float *kept = tape(x.sums, r, j, b, D), *out = x.out + ((first + b) * J + j) * D;
          for (Index d = 0; d < D; d++) {
            kept[d] = s(j * D + d)[b];
            a(j * D + d)[b] = (x.accumulate ? a(j * D + d)[b] : 0) + factor * kept[d];
          }
          for (Index d = 0; d < D && r == terms.last; d++) out[d] = kept[d] * (x.squash_output ? factor : 1);
          for (int which = 0; which < 2; which++)
            tape(x.normalizers, r, j, b, 2)[which] = normalizers(2 * j + which)[b];
        }
      }
    }
  }

  void backward() const {
    fill(d_v.first, J * D * d_v.stride, 0);  // Every later a holds an iteration's v, so d_v = sum of d_a.
    fill(vectors.first, terms.count() * J * D * vectors.stride, 0);
    for (Index r = terms.last; r >= terms.first; r--) {
      recall(r);
      pass([&](const Scratch& mine, Index begin, Index end, Index column) {
        for (Index i = begin; i < end; i++) input_backward(mine, r, i, column);
      });
      for (Index row = 0; row < J * D && terms.has_logit(r); row++) {
        copy(vectors(terms.of_logit(r) * J * D + row), a(row), width);
        if (!x.accumulate) fill(d_v(row), width, 0);
        for (int split = 0; split < splits; split++) add(d_v(row), scratch[split].sums(row), width);
      }
    }
    in_parallel(splits, x.threads, [&](Index split, int) {
      for (Index i = split * x.I / splits; i < (split + 1) * x.I / splits; i++) write_gradients(scratch[split], i);
    });
  }

 private:
  struct Scratch {
    Rows sums, normalizers;  // of a split: s or d_a, and the max and sum of a softmax over inputs
    Vec *chunk, *votes, *c, *d_c;
    Rows u, d_u, d_votes, d_weight;
  };

  template <class Body> void pass(Body body) const {
    in_parallel(splits, x.threads, [&](Index split, int) {
      const Scratch& mine = scratch[split];
      fill(mine.sums.first, J * D * mine.sums.stride, 0);
      for (Index j = 0; j < J; j++) {
        fill(mine.normalizers(2 * j), width, kLowest);
        fill(mine.normalizers(2 * j + 1), width, 0);
      }
      for (Index begin = split * x.I / splits, last = (split + 1) * x.I / splits, end; begin < last; begin = end) {
        end = min(last, (begin / kChunk + 1) * kChunk);
        for (Index column = 0; column < width; column += kLanes) {
          load_chunk(mine.chunk + begin % kChunk * K, begin, end, column);
          body(mine, begin, end, column);
        }
      }
    });
  }

  bool is_present(Index i, Index b) const { return b < count && (!x.mask || x.mask[(first + b) * x.I + i]); }
  bool has_bias(Index j, Index b) const { return x.bias && (!x.output_mask || x.output_mask[(first + b) * J + j]); }
  float* tape(float* part, Index r, Index j, Index b, Index size) const {
    return part + (((first + b) * x.iterations + r) * J + j) * size;
  }

  template <class Value> Vec gather(Index i, Index column, float otherwise, Value value) const {
    Vec lanes = splat(otherwise);
    for (int lane = 0; lane < kLanes; lane++)
      if (is_present(i, column + lane)) lanes[lane] = value(first + column + lane);
    return lanes;
  }

  void load_capsules(Rows u, Index i) const {
    for (Index b = 0; b < width; b++) {
      const float* capsule = is_present(i, b) ? x.inputs + (first + b) * x.sample_stride + i * x.input_stride : nullptr;
      for (Index k = 0; k < K; k++) u(k)[b] = capsule ? capsule[k] : 0;
      if (!capsule) continue;
      __builtin_prefetch(capsule + 2 * kPadding, 0, 2);
      __builtin_prefetch(x.d_inputs + ((first + b) * x.I + i) * K + 2 * kPadding, 1, 2);
    }
  }

  // The capsules of some inputs, K vectors each. Each sample's are read in one run.
  void load_chunk(Vec* chunk, Index begin, Index end, Index column) const {
    const Index floats = (end - begin) * K;
    if (x.input_stride != K || floats < kLanes) return gather_chunk(chunk, begin, end, column);
    const ConstRows samples{x.inputs + (first + column) * x.sample_stride + begin * K, x.sample_stride};
    for (Index next = 0; next < floats; next += kLanes) {
      const Index start = min(next, floats - kLanes);
      Vec block[kLanes];
      CAPSROUTE_UNROLL for (int b = 0; b < kLanes; b++) {
        block[b] = column + b < count ? load(samples(b) + start) : Vec{};
        __builtin_prefetch(samples(b) + start + floats, 0, 2);
      }
      transpose(block);
      CAPSROUTE_UNROLL for (int k = 0; k < kLanes; k++) chunk[start + k] = block[k];
    }
    for (Index i = begin; i < end && x.mask; i++) {
      const IntVec is_there = gather(i, column, 0, [](Index) { return 1.f; }) > 0;
      for (Index k = (i - begin) * K; k < (i + 1 - begin) * K; k++) chunk[k] = is_there ? chunk[k] : Vec{};
    }
  }

  void gather_chunk(Vec* chunk, Index begin, Index end, Index column) const {
    float* lanes = reinterpret_cast<float*>(chunk);
    for (Index b = column; b < column + kLanes; b++) {
      for (Index i = begin; i < end; i++) {
        float* to = lanes + (i - begin) * K * kLanes + (b - column);
        const float* capsule = x.inputs + (first + b) * x.sample_stride + i * x.input_stride;
        if (is_present(i, b))
          for (Index k = 0; k < K; k++) to[k * kLanes] = capsule[k];
        else
          for (Index k = 0; k < K; k++) to[k * kLanes] = 0;
      }
    }
  }

  // vote_ij = W_ij u_i. CapsNet's K is a constant, so that u stays in registers.
  void make_votes(const Scratch& mine, Index i) const {
    const auto run = [rows = J * D, votes = mine.votes, W = x.weight + i * J * D * K](const Vec* u, auto K) {
      for_row_blocks<8>(rows, [&](Index row, auto count) {
        Vec sums[count.kValue] = {};
        const Index terms = K;
        const float* matrix = W + row * K;
        CAPSROUTE_UNROLL for (Index k = 0; k < terms; k++) {
          CAPSROUTE_UNROLL for (int n = 0; n < count.kValue; n++) sums[n] += matrix[n * K + k] * u[k];
        }
        CAPSROUTE_UNROLL for (int n = 0; n < count.kValue; n++) votes[row + n] = sums[n];
      });
    };
    const Vec* u = mine.chunk + i % kChunk * K;
    if (K != 8) return run(u, K);
    const Vec held[8] = {u[0], u[1], u[2], u[3], u[4], u[5], u[6], u[7]};
    run(held, Width<8>{});
  }

  Vec vote_dot(const Scratch& mine, Rows y, Index j, Index column) const {
    Vec sums[4] = {};  // One sum would wait for each multiply-add in turn.
    Index row = j * D;
    for (; row + 4 <= (j + 1) * D; row += 4) {
      CAPSROUTE_UNROLL for (int n = 0; n < 4; n++) sums[n] += mine.votes[row + n] * load(y(row + n) + column);
    }
    for (; row < (j + 1) * D; row++) sums[0] += mine.votes[row] * load(y(row) + column);
    return sums[0] + sums[1] + (sums[2] + sums[3]);
  }

  // b_ij = initial_ij + vote_ij . a_j, or -infinity for what is absent; over outputs, then its softmax.
  void couple(const Scratch& mine, Index r, Index i, Index column) const {
    const bool is_whole = !x.mask && column + kLanes <= count;
    const Vec absent = is_whole ? Vec{} : gather(i, column, -kInfinity, [](Index) { return 0.f; });
    Vec row_max = splat(kLowest);
    for (Index j = 0; j < J; j++) {
      Vec b = !x.logits && !x.output_mask ? absent : gather(i, column, -kInfinity, [&](Index sample) {
        if (x.output_mask && !x.output_mask[sample * J + j]) return -kInfinity;
        return x.logits ? x.logits[sample * x.logit_stride + i * J + j] : 0;
      });
      if (r > 0) b = initial_logit(x, r, b) + vote_dot(mine, a, j, column);
      mine.c[j] = b;
      row_max = max(row_max, b);
    }
    const Rows c{reinterpret_cast<float*>(mine.c), kLanes};
    if (x.softmax_over_outputs) softmax_over_outputs<1>(J, c, {row_max}, c);
  }

  Vec input_weight(Index i, Index column) const {
    return !x.input_weights ? splat(1)
                            : gather(i, column, 0, [&](Index sample) { return x.input_weights[sample * x.I + i]; });
  }

  void add_votes(const Scratch& mine, Index j, Index column, Vec shrink, Vec factor) const {
    const Rows sums = mine.sums;
    const Vec* votes = mine.votes;
    for (Index row = j * D, end = row + D; row < end; row++)
      store(sums(row) + column, load(sums(row) + column) * shrink + factor * votes[row]);
  }

  // While every c is 1 / J, s_j += sum_i W_ij u_i / J needs no vote on its own.
  void add_evenly(const Scratch& mine, Index begin, Index end, Index column) const {
    for_row_blocks<8>(J * D, [&](Index row, auto rows) {
      Vec sums[rows.kValue] = {};
      for (Index i = begin; i < end; i++) {
        const float* matrix = x.weight + (i * J * D + row) * K;
        const Vec* u = mine.chunk + i % kChunk * K;
        for (Index k = 0; k < K; k++) {
          CAPSROUTE_UNROLL for (int n = 0; n < rows.kValue; n++) sums[n] += matrix[n * K + k] * u[k];
        }
      }
      CAPSROUTE_UNROLL for (int n = 0; n < rows.kValue; n++) {
        store(mine.sums(row + n) + column, load(mine.sums(row + n) + column) + sums[n] / float(J));
      }
    });
  }

  // s_j += c_ij vote_ij, with a running softmax if that is over inputs.
  void add_input(const Scratch& mine, Index r, Index i, Index column) const {
    make_votes(mine, i);
    couple(mine, r, i, column);
    const Vec weight = input_weight(i, column);
    for (Index j = 0; j < J; j++) {
      Vec c = mine.c[j], shrink = splat(1);
      if (!x.softmax_over_outputs) {
        float *running_max = mine.normalizers(2 * j) + column, *running_sum = mine.normalizers(2 * j + 1) + column;
        const Vec new_max = max(load(running_max), c);
        shrink = exp_nonpositive(load(running_max) - new_max);
        c = exp_nonpositive(c - new_max);
        store(running_max, new_max);
        store(running_sum, load(running_sum) * shrink + c);
      }
      add_votes(mine, j, column, shrink, c * weight);
    }
  }

  void combine_splits() const {
    fill(s.first, J * D * s.stride, 0);
    for (Index j = 0; j < J; j++) {
      for (Index column = 0; column < width; column += kLanes) {
        const auto of = [&](int split, int which) { return load(scratch[split].normalizers(2 * j + which) + column); };
        Vec row_max = splat(kLowest), sum{};
        for (int split = 0; split < splits; split++) row_max = max(row_max, of(split, 0));
        for (int split = 0; split < splits; split++) sum += of(split, 1) * exp_nonpositive(of(split, 0) - row_max);
        store(normalizers(2 * j) + column, row_max);
        store(normalizers(2 * j + 1) + column, sum);
        for (int split = 0; split < splits; split++) {
          const Vec factor = exp_nonpositive(of(split, 0) - row_max) / max(sum, splat(1));
          for (Index row = j * D; row < (j + 1) * D; row++)
            store(s(row) + column, load(s(row) + column) + factor * load(scratch[split].sums(row) + column));
        }
      }
    }
  }

  float column_dot(Rows y, Rows z, Index j, Index b) const {
    float sum = 0;
    for (Index row = j * D; row < (j + 1) * D; row++) sum += y(row)[b] * z(row)[b];
    return sum;
  }

  // Iteration r's s without its bias, and its a, normalizers and d_s.
  void recall(Index r) const {
    const Rows d_s = vectors.every(terms.of_coupling(r) * J * D);
    fill(a.first, J * D * a.stride, 0);
    fill(normalizers.first, 2 * J * normalizers.stride, 0);
    fill(s.first, J * D * s.stride, 0);
    for (Index j = 0; j < J; j++) {
      for (Index b = 0; b < count; b++) {
        float squares = 0, factor = 0;
        for (Index earlier = 0; earlier <= r; earlier++) {
          for (Index d = 0; d < D; d++) s(j * D + d)[b] = tape(x.sums, earlier, j, b, D)[d];
          squares = column_dot(s, s, j, b);
          factor = squash_factor(squares, x.squash_constant);
          for (Index row = j * D; row < (j + 1) * D && earlier < r; row++)
            a(row)[b] = (x.accumulate ? a(row)[b] : 0) + factor * s(row)[b];
        }
        for (Index d = 0; d < D; d++)
          d_s(j * D + d)[b] = r == terms.last ? x.d_out[((first + b) * J + j) * D + d] : d_v(j * D + d)[b];
        if (r < terms.last || x.squash_output) {
          const float slope = squash_slope(squares, column_dot(s, d_s, j, b), x.squash_constant);
          for (Index row = j * D; row < (j + 1) * D; row++) d_s(row)[b] = factor * d_s(row)[b] + slope * s(row)[b];
        }
        for (Index row = j * D; row < (j + 1) * D && has_bias(j, b); row++) {
          x.d_bias[(first + b) * J * D + row] += d_s(row)[b];
          s(row)[b] -= x.bias[row];
        }
        for (int which = 0; which < 2; which++) normalizers(2 * j + which)[b] = tape(x.normalizers, r, j, b, 2)[which];
      }
    }
  }

  float* weights_of(Index i, Index t, Index j) const { return weights((i * terms.count() + t) * J + j); }

  // Over inputs, sum(c d_c) is s . d_s. Subtracting first leaves exactly 0 where one vote is all of s.
  Vec deviation(const Scratch& mine, Vec weight, Rows d_s, Index j, Index column) const {
    Vec sum{};
    for (Index row = j * D; row < (j + 1) * D; row++)
      sum += (weight * mine.votes[row] - load(s(row) + column)) * load(d_s(row) + column);
    return sum;
  }

  // Keeps c and d_b = c (d_c - sum(c d_c)), and adds d_b_ij vote_ij to d_a_j.
  void input_backward(const Scratch& mine, Index r, Index i, Index column) const {
    const bool needs_d_b = terms.has_logit(r) || x.d_logits || x.d_input_weights;
    if (r > 0 || needs_d_b) make_votes(mine, i);
    couple(mine, r, i, column);
    const Vec weight = input_weight(i, column);
    const Rows d_s = vectors.every(terms.of_coupling(r) * J * D);
    Vec d_weight{};
    for (Index j = 0; j < J; j++) {
      if (!x.softmax_over_outputs)
        mine.c[j] = exp_nonpositive(mine.c[j] - load(normalizers(2 * j) + column)) /
                    max(load(normalizers(2 * j + 1) + column), splat(1));
      store(weights_of(i, terms.of_coupling(r), j) + column, mine.c[j] * weight);
      if (!needs_d_b) continue;
      mine.d_c[j] = vote_dot(mine, d_s, j, column);
      d_weight += mine.c[j] * mine.d_c[j];
    }
    const auto add_lanes = [&](float* gradient, Index stride, Vec lanes) {
      for (Index lane = 0; lane < min<Index>(kLanes, count - column); lane++)
        gradient[(first + column + lane) * stride] += lanes[lane];
    };
    for (Index j = 0; j < J && needs_d_b; j++) {
      const Vec d_b = mine.c[j] * (x.softmax_over_outputs ? weight * (mine.d_c[j] - d_weight)
                                                          : deviation(mine, weight, d_s, j, column));
      if (x.d_logits && counts_initial(x, r)) add_lanes(x.d_logits + i * J + j, x.I * J, d_b);
      if (terms.has_logit(r)) {
        store(weights_of(i, terms.of_logit(r), j) + column, d_b);
        add_votes(mine, j, column, splat(1), d_b);
      }
    }
    if (x.d_input_weights) add_lanes(x.d_input_weights + i, x.I, d_weight);
  }

  // d_vote_ij = sum over iterations of c_ij d_s_j + d_b_ij a_j
  // d_W_ij = d_vote_ij u_i^T      d_u_i = sum_j W_ij^T d_vote_ij
  void write_gradients(const Scratch& mine, Index i) const {
    load_capsules(mine.u, i);
    for (Index j = 0; j < J; j++) {
      for (Index column = 0; column < width; column += kLanes) {
        for_row_blocks<8>(D, [&](Index d, auto rows) {
          Vec sums[rows.kValue] = {};
          for (Index t = 0; t < terms.count(); t++) {
            const Vec w = load(weights_of(i, t, j) + column);
            const Rows from = vectors.every((t * J + j) * D + d);
            CAPSROUTE_UNROLL for (int n = 0; n < rows.kValue; n++) sums[n] += w * load(from(n) + column);
          }
          CAPSROUTE_UNROLL for (int n = 0; n < rows.kValue; n++) store(mine.d_votes(d + n) + column, sums[n]);
        });
      }
      const Index matrix = (i * J + j) * D * K;
      const auto W_column = [W = x.weight + matrix](Index k) { return W + k; };
      weighted_sums(K, D, width, W_column, K, mine.d_votes, mine.d_u, j ? Write::kAdd : Write::kReplace);
      dot_products(D, K, width, mine.d_votes, mine.u, mine.d_weight);
      for (Index d = 0; d < D; d++) {
        float* row = x.d_weight + matrix + d * K;
        for (Index k = 0; k < K; k++) row[k] = (first ? row[k] : 0) + mine.d_weight(d)[k];
      }
    }
    for (Index b = 0; b < count; b++)
      for (Index k = 0; k < K; k++) x.d_inputs[((first + b) * x.I + i) * K + k] = is_present(i, b) ? mine.d_u(k)[b] : 0;
  }

  const Agreement& x;
  const Index J, D, K;
  const Terms terms;
  int splits;
  Index first = 0, count = 0, width = 0;
  Rows s, a, d_v, normalizers;
  Rows vectors;  // J D rows for each term
  Rows weights;  // J rows for each input and term
  Scratch* scratch;
};

inline Index workspace(const Agreement& x) {
  Arena arena;
  Layer(x, arena);
  return arena.bytes;
}

inline void run(const Agreement& x) {
  Arena arena(x.workspace);
  Layer layer(x, arena);
  for (Index first = 0; first < x.B; first += kGroup) {
    layer.start(first);
    x.d_out ? layer.backward() : layer.forward();
  }
}

}  // namespace capsroute::CAPSROUTE_ISA::agreement::per_pair
