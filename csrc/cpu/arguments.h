// A kernel's arguments and then its results, which a binding reads in order from a tuple.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "dlpack.h"
#include "kernels.h"

namespace capsroute::binding {

namespace py = pybind11;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// None has no axes.
struct Tensor {
  void* numbers = nullptr;
  int axes = 0;
  Index sizes[5] = {}, strides[5] = {}, itemsize = 0;
  bool is_bfloat = false;

  bool is_bfloat16() const { return is_bfloat; }
  bool is_float16() const { return itemsize == 2 && !is_bfloat; }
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

// These are found when the module is imported.
inline const dlpack::ExchangeApi* tensors;
inline py::handle get_num_threads;

// It holds any copies for as long as the kernel reads them.
class Arguments {
 public:
  explicit Arguments(const py::tuple& items) : threads(get_num_threads().cast<int>()), items(items) {}

  size_t left() const { return items.size() - next; }
  double number() { return take().cast<double>(); }
  Tensor tensor() { return read(last = take()); }

  // Of the tensor that was read last.
  Tensor dense_copy() { return read(copies.emplace_back(last.attr("contiguous")())); }

  Tensor dense(int first = 0) {
    const Tensor x = tensor();
    return x.is_dense(first) ? x : dense_copy();
  }

  Tensor result() {
    const Tensor x = tensor();
    prefer_huge_pages(x.numbers, x.numel() * x.itemsize);
    return x;
  }

  // Calls kernel(workspace) without Python's lock.
  template <class Kernel> void run(Index bytes, const Kernel& kernel) const {
    const Workspace workspace = allocate(bytes);
    char* const start = workspace ? static_cast<char*>(workspace->tensor.data) : nullptr;
    prefer_huge_pages(start, bytes);
    const py::gil_scoped_release without_gil;
    kernel(start);
  }

  const int threads;

 private:
  using Workspace = std::unique_ptr<dlpack::ManagedTensor, void (*)(dlpack::ManagedTensor*)>;

  // By PyTorch, so that its profiler counts it.
  static Workspace allocate(Index bytes) {
    if (bytes == 0) return {nullptr, nullptr};
    std::int64_t floats = bytes / 4 + 1;
    dlpack::Tensor like{nullptr, dlpack::kCpu, 0, 1, dlpack::kFloat, 32, 1, &floats, nullptr, 0};
    dlpack::ManagedTensor* made;
    const auto set_error = [](void*, const char*, const char* text) { PyErr_SetString(PyExc_RuntimeError, text); };
    if (tensors->allocate(&like, &made, nullptr, set_error)) throw py::error_already_set();
    return {made, made->deleter};
  }

  static Tensor read(py::handle object) {
    if (object.is_none()) return {};
    dlpack::Tensor given;
    if (tensors->view(object.ptr(), &given)) throw py::error_already_set();
    require(given.device_type == dlpack::kCpu && given.ndim <= 5, "a tensor is not on the CPU, or has too many axes");
    Tensor x{static_cast<char*>(given.data) + given.byte_offset, given.ndim};
    for (int axis = 0; axis < x.axes; axis++) x.sizes[axis] = given.shape[axis], x.strides[axis] = given.strides[axis];
    x.itemsize = given.bits / 8;
    x.is_bfloat = given.code == dlpack::kBfloat;
    return x;
  }

  py::handle take() {
    require(left() > 0, "a kernel was given too few arguments");
    return PyTuple_GET_ITEM(items.ptr(), next++);
  }

  const py::tuple& items;
  size_t next = 0;
  py::handle last;
  std::vector<py::object> copies;
};

// An instruction set's kernels.
struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  const Kernels* for_bfloat16 = nullptr;  // with products in bfloat16
};

}  // namespace capsroute::binding
