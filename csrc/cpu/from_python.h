// Arguments from a tuple. Tensors are used through their Python methods alone, so no PyTorch header is needed.
#pragma once

#include "../structs.h"
#include "arguments.h"

// An attribute whose name is interned once.
#define CAPSROUTE_GET(object, name)                                       \
  py::getattr(object, [] {                                                \
    static const py::handle interned = PyUnicode_InternFromString(#name); \
    return interned;                                                      \
  }())

namespace capsroute::binding {

class FromPython final : public Arguments {
 public:
  explicit FromPython(const py::tuple& items) : items(items) {
    static const py::handle get = py::object(py::module_::import("torch").attr("get_num_threads")).release();
    threads = get().cast<int>();
  }

  size_t left() const override { return items.size() - next; }
  double number() override { return items[next++].cast<double>(); }
  Tensor tensor() override { return read(last = items[next++]); }

  Tensor dense_copy() override {
    copies.push_back(CAPSROUTE_GET(last, contiguous)());
    return read(copies.back());
  }

  void run(Index bytes, const std::function<void(char*)>& kernel) override {
    py::object workspace = py::none();
    if (bytes) workspace = CAPSROUTE_GET(items[0], new_empty)(bytes / first_itemsize + 1);
    char* const start = from_python<char*>(workspace);
    prefer_huge_pages(start, bytes);
    const py::gil_scoped_release without_gil;
    kernel(start);
  }

 private:
  Tensor read(py::handle object) {
    Tensor x;
    if (object.is_none()) return x;
    const py::tuple shape = CAPSROUTE_GET(object, shape), stride = CAPSROUTE_GET(object, stride)();
    require((x.axes = int(shape.size())) <= 5, "a tensor has too many axes");
    for (int axis = 0; axis < x.axes; axis++) {
      x.sizes[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
      x.strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), axis));
    }
    x.itemsize = PyLong_AsLong(CAPSROUTE_GET(object, itemsize).ptr());
    x.numbers = from_python<void*>(object);
    if (next == 1) first_itemsize = x.itemsize;
    return x;
  }

  const py::tuple& items;
  size_t next = 0;
  py::object last;
  Index first_itemsize = 1;
  std::vector<py::object> copies;
};

}  // namespace capsroute::binding
