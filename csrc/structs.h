// Fills a struct from a Python dict of its members, by name.
//
// A pointer is given as a tensor, an address or None. A tensor is only asked for its `data_ptr()`,
// so the bindings need no PyTorch headers and outlive a PyTorch upgrade.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>

#include "problem.h"

// Interned once, a name is found by its address. pybind11's keyword arguments are hashed on each call.
#define CAPSROUTE_NAME(name) \
  [] { static PyObject* const interned = PyUnicode_InternFromString(#name); return interned; }()

// For use in a struct's `members`, which lists them in any order.
#define CAPSROUTE_MEMBER(name) visit(CAPSROUTE_NAME(name), x.name)

namespace capsroute {

namespace py = pybind11;

template <class T> T from_python(py::handle value) {
  if constexpr (std::is_pointer_v<T>) {
    if (value.is_none()) return nullptr;
    if (PyLong_Check(value.ptr())) return reinterpret_cast<T>(value.cast<std::uintptr_t>());
    const py::object address = py::reinterpret_steal<py::object>(PyObject_CallMethodNoArgs(value.ptr(), CAPSROUTE_NAME(data_ptr)));
    if (!address) throw py::error_already_set();
    return reinterpret_cast<T>(address.cast<std::uintptr_t>());
  } else {
    return value.cast<T>();
  }
}

template <class Struct> [[noreturn]] void refuse(const py::dict& given) {
  py::set names;
  Struct x{};
  members(x, [&](PyObject* name, const auto&) { names.add(py::handle(name)); });
  const py::set keys(given);
  const auto listed = [](const py::object& some) { return py::repr(py::module_::import("builtins").attr("sorted")(some)); };
  throw py::type_error(py::str("{}: missing members {}, unknown members {}")
                           .format(py::type_id<Struct>(), listed(names - keys), listed(keys - names))
                           .template cast<std::string>());
}

// Raises TypeError unless the keys are exactly the struct's members.
template <class Struct> Struct from_dict(const py::dict& given) {
  Struct x{};
  std::size_t found = 0;
  members(x, [&](PyObject* name, auto& member) {
    PyObject* value = PyDict_GetItem(given.ptr(), name);
    if (!value) refuse<Struct>(given);
    member = from_python<std::remove_reference_t<decltype(member)>>(value), found++;
  });
  if (found != given.size()) refuse<Struct>(given);
  return x;
}

template <class Visit> void members(Sizes& x, Visit visit) {
  CAPSROUTE_MEMBER(B), CAPSROUTE_MEMBER(T), CAPSROUTE_MEMBER(N), CAPSROUTE_MEMBER(J);
  CAPSROUTE_MEMBER(Dm), CAPSROUTE_MEMBER(Du), CAPSROUTE_MEMBER(features), CAPSROUTE_MEMBER(iterations);
}

template <class Visit> void members(Options& x, Visit visit) {
  CAPSROUTE_MEMBER(softmax_over_outputs), CAPSROUTE_MEMBER(alpha_power), CAPSROUTE_MEMBER(beta_power);
  CAPSROUTE_MEMBER(keep_scale), CAPSROUTE_MEMBER(eps);
}

template <class Real, class Visit> void members(InputsOf<Real>& x, Visit visit) {
  CAPSROUTE_MEMBER(context), CAPSROUTE_MEMBER(capsules), CAPSROUTE_MEMBER(sample_stride), CAPSROUTE_MEMBER(capsule_stride);
  CAPSROUTE_MEMBER(query_weight), CAPSROUTE_MEMBER(query_bias);
  CAPSROUTE_MEMBER(gate_weight), CAPSROUTE_MEMBER(gate_bias), CAPSROUTE_MEMBER(gram_weight);
  CAPSROUTE_MEMBER(mask), CAPSROUTE_MEMBER(statistics), CAPSROUTE_MEMBER(keep);
}

}  // namespace capsroute
