// Fills a struct from a Python dict of its members, by name.
//
// A pointer is given as a tensor, an address or None. A tensor is only asked for its `data_ptr()`,
// so the bindings need no PyTorch headers and outlive a PyTorch upgrade.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "problem.h"

namespace capsroute {

namespace py = pybind11;

template <class T> T from_python(py::handle value) {
  if constexpr (std::is_pointer_v<T>) {
    if (value.is_none()) return nullptr;
    if (PyLong_Check(value.ptr())) return reinterpret_cast<T>(value.cast<std::uintptr_t>());
    static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
    const auto address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(value.ptr(), data_ptr));
    if (!address) throw py::error_already_set();
    return reinterpret_cast<T>(address.cast<std::uintptr_t>());
  } else {
    return value.cast<T>();
  }
}

// Interned once, a name is found by its address. pybind11's keyword arguments are hashed on each call.
template <class Struct> std::vector<PyObject*> interned_names() {
  std::vector<PyObject*> names;
  Struct x{};
  x.members([&](const char* listed, const auto&...) {
    while (*listed) {
      const std::string name(listed, std::strcspn(listed, ", "));
      names.push_back(PyUnicode_InternFromString(name.c_str()));
      listed += name.size();
      listed += std::strspn(listed, ", ");
    }
  });
  return names;
}

template <class Struct> [[noreturn]] void refuse(const py::dict& given) {
  py::set names;
  for (PyObject* name : interned_names<Struct>()) names.add(py::handle(name));
  const py::set keys(given);
  const py::object sorted = py::module_::import("builtins").attr("sorted");
  throw py::type_error(py::str("{}: missing members {}, unknown members {}")
                           .format(py::type_id<Struct>(), sorted(names - keys), sorted(keys - names))
                           .template cast<std::string>());
}

// Raises TypeError unless the keys are exactly the struct's members.
template <class Struct> Struct from_dict(const py::dict& given) {
  static const std::vector<PyObject*> names = interned_names<Struct>();
  if (given.size() != names.size()) refuse<Struct>(given);
  auto name = names.begin();
  const auto fill = [&](auto& member) {
    PyObject* value = PyDict_GetItem(given.ptr(), *name++);
    if (!value) refuse<Struct>(given);
    member = from_python<std::remove_reference_t<decltype(member)>>(value);
  };
  Struct x{};
  x.members([&](const char*, auto&... each) { (fill(each), ...); });
  return x;
}

}  // namespace capsroute
