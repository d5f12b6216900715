// The products of a linear layer, from their arguments to agreement/linear.h.
#pragma once

#include "arguments.h"

namespace capsroute::binding {

// All axes but the last, as the rows of one matrix.
inline Array matrix_of(const Tensor& x) {
  return {x.numbers, x.is_bfloat16(), {x.numel() / x.last(), 1, x.last()}, {x.last(), x.last(), 1}};
}

// x and W; then y = x W^T in float32.
inline void linear(const InstructionSet& set, Arguments& given) {
  const Tensor x = given.dense(), W = given.dense(), y = given.result();
  given.run(0, [&](char*) { set.kernels->linear(matrix_of(x), matrix_of(W), matrix_of(y), given.threads); });
}

// d_y, x and W; then d_x = d_y W and d_W = d_y^T x, of which either may be None.
inline void linear_backward(const InstructionSet& set, Arguments& given) {
  const Tensor d_y = given.dense(), x = given.dense(), W = given.dense(), d_x = given.result(), d_W = given.result();
  given.run(0, [&](char*) {
    if (d_x.axes) set.kernels->linear_gradient(matrix_of(d_y), matrix_of(W), matrix_of(d_x), false, given.threads);
    if (d_W.axes) set.kernels->linear_gradient(matrix_of(d_y), matrix_of(x), matrix_of(d_W), true, given.threads);
  });
}

}  // namespace capsroute::binding
