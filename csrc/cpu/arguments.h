// A kernel's arguments and then its results, which a binding reads in order. They come from Python or from an op.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

#include "kernels.h"

namespace capsroute::binding {

// None has no axes.
struct Tensor {
  void* numbers = nullptr;
  int axes = 0;
  Index sizes[5] = {}, strides[5] = {}, itemsize = 0;

  bool is_bfloat16() const { return itemsize == 2; }
  Index numel(int first = 0) const { return first == axes ? 1 : sizes[first] * numel(first + 1); }
  Index last(int back = 0) const { return sizes[axes - 1 - back]; }
  template <class T = float> T* data() const { return static_cast<T*>(numbers); }

  bool is_dense(int first = 0) const {
    for (int axis = first; axis < axes; axis++)
      if (sizes[axis] > 1 && strides[axis] != numel(axis + 1)) return false;
    return true;
  }

  Array array() const {
    return {numbers, is_bfloat16(), {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1], strides[2]}};
  }
};

// It holds any copies for as long as the kernel reads them.
class Arguments {
 public:
  virtual size_t left() const = 0;
  virtual double number() = 0;
  virtual Tensor tensor() = 0;
  virtual Tensor dense_copy() = 0;  // of the tensor that was read last
  // Calls kernel(workspace) without Python's lock.
  virtual void run(Index bytes, const std::function<void(char*)>& kernel) = 0;

  Tensor dense(int first = 0) {
    const Tensor x = tensor();
    return x.is_dense(first) ? x : dense_copy();
  }

  Tensor result() {
    const Tensor x = tensor();
    prefer_huge_pages(x.numbers, x.numel() * x.itemsize);
    return x;
  }

  int threads = 1;

 protected:
  ~Arguments() = default;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// An instruction set's kernels.
struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  const Kernels* for_bfloat16 = nullptr;  // with products in bfloat16
};

}  // namespace capsroute::binding
