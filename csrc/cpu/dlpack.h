// The part of DLPack 1's C interface that reads and allocates PyTorch's tensors, so that no PyTorch header is needed.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace capsroute::dlpack {

struct Version {
  std::uint32_t major, minor;
};

struct Tensor {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kFloat = 2, kBfloat = 4;

struct ManagedTensor {
  Version version;
  void* manager;
  void (*deleter)(ManagedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

struct ExchangeApi {
  Version version;
  const ExchangeApi* older;
  int (*allocate)(Tensor* like, ManagedTensor** out, void* context,
                  void (*set_error)(void* context, const char* kind, const char* message));
  void *managed_from_python, *managed_to_python;
  int (*view)(void* object, Tensor* out);
};

inline const ExchangeApi& api_of_pytorch() {
  const pybind11::capsule found = pybind11::module_::import("torch").attr("Tensor").attr("__dlpack_c_exchange_api__");
  for (const ExchangeApi* api = found.get_pointer<ExchangeApi>(); api; api = api->older)
    if (api->version.major == 1 && api->view) return *api;
  throw pybind11::import_error("this PyTorch does not speak version 1 of DLPack");
}

}  // namespace capsroute::dlpack
