// What a call's checks and choices depend on, as a key for runtime/shortcuts.py.
#pragma once

#include "arguments.h"

namespace capsroute::binding {

inline py::handle tensor_type, parameter_type;  // These are found when the module is imported.

// None if an item is not an ordinary tensor on the CPU, a number, a string or None. Each starts with its type, so 1,
// 1.0 and True differ.
inline py::object signature(const py::tuple& items) {
  static const py::handle is_neg = PyUnicode_InternFromString("is_neg");
  static const py::handle requires_grad = PyUnicode_InternFromString("requires_grad");
  std::string key;
  key.reserve(1024);
  const auto add = [&](const auto&... x) { (key.append(reinterpret_cast<const char*>(&x), sizeof(x)), ...); };
  for (const py::handle item : items) {
    PyObject* const x = item.ptr();
    const py::handle type = py::type::handle_of(item);
    add(type);
    if (x == Py_None || PyBool_Check(x)) add(x == Py_True);
    else if (PyLong_CheckExact(x)) add(PyLong_AsLongLong(x));
    else if (PyFloat_CheckExact(x)) add(PyFloat_AsDouble(x));
    else if (PyUnicode_CheckExact(x)) {
      Py_ssize_t size;
      const char* const text = PyUnicode_AsUTF8AndSize(x, &size);
      if (text) add(size), key.append(text, size);
    } else if (dlpack::Tensor view; !type.is(tensor_type) && !type.is(parameter_type)) {
      return py::none();
    } else if (tensors->view(x, &view) == 0) {
      if (view.device_type != dlpack::kCpu || !view.data || item.attr(is_neg)().ptr() == Py_True) return py::none();
      add(view.code, view.bits, view.lanes, view.ndim, item.attr(requires_grad).ptr() == Py_True);
      for (int axis = 0; axis < view.ndim; axis++) add(view.shape[axis], view.strides[axis]);
    }
    if (PyErr_Occurred()) return PyErr_Clear(), py::none();  // The call's own checks will name the cause.
  }
  return py::bytes(key);
}

}  // namespace capsroute::binding
