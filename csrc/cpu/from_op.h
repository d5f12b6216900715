// Arguments from the op `capsroute::launch`, through which a compiled graph runs a kernel without Python.
// It uses PyTorch's stable C interface as of 2.10. Python finds the functions, so nothing is linked.
#pragma once

#include <cstring>
#include <vector>

#include "arguments.h"

namespace capsroute::binding {

using Handle = void*;
using Boxed = std::uint64_t;  // StableIValue
using Error = std::int32_t;

struct Torch {
  Error (*aoti_torch_library_init_impl)(const char*, const char*, const char*, std::uint32_t, Handle*);
  Error (*torch_library_impl)(Handle, const char*, void (*)(Boxed*, std::uint64_t, std::uint64_t), std::uint64_t);
  Error (*torch_get_num_threads)(std::uint32_t*);
  Error (*torch_string_c_str)(Handle, const char**);
  Error (*torch_delete_string)(Handle);
  Error (*torch_list_size)(Handle, size_t*);
  Error (*torch_list_get_item)(Handle, size_t, Boxed*);
  Error (*torch_delete_list)(Handle);
  Error (*aoti_torch_get_data_ptr)(Handle, void**);
  Error (*aoti_torch_get_dim)(Handle, Index*);
  Error (*aoti_torch_get_sizes)(Handle, Index**);
  Error (*aoti_torch_get_strides)(Handle, Index**);
  Error (*aoti_torch_get_dtype)(Handle, std::int32_t*);
  size_t (*aoti_torch_dtype_element_size)(std::int32_t);
  std::int32_t (*aoti_torch_dtype_uint8)();
  std::int32_t (*aoti_torch_device_type_cpu)();
  Error (*aoti_torch_empty_strided)(Index, const Index*, const Index*, std::int32_t, std::int32_t, std::int32_t,
                                    Handle*);
  Error (*aoti_torch_copy_)(Handle, Handle, std::int32_t);
  Error (*aoti_torch_delete_tensor_object)(Handle);
  CAPSROUTE_MEMBERS(aoti_torch_library_init_impl, torch_library_impl, torch_get_num_threads, torch_string_c_str,
                    torch_delete_string, torch_list_size, torch_list_get_item, torch_delete_list,
                    aoti_torch_get_data_ptr, aoti_torch_get_dim, aoti_torch_get_sizes, aoti_torch_get_strides,
                    aoti_torch_get_dtype, aoti_torch_dtype_element_size, aoti_torch_dtype_uint8,
                    aoti_torch_device_type_cpu, aoti_torch_empty_strided, aoti_torch_copy_,
                    aoti_torch_delete_tensor_object)
};

inline Torch torch;
constexpr std::uint64_t kTorchVersion = std::uint64_t(2) << 56 | std::uint64_t(10) << 48;

inline void check(Error error) {
  if (error) throw std::runtime_error("PyTorch failed in a call of capsroute::launch, perhaps for lack of memory");
}

// Each of these takes over what it is given.
inline std::string take_text(Boxed boxed) {
  const char* letters;
  check(torch.torch_string_c_str(Handle(boxed), &letters));
  std::string text(letters);
  torch.torch_delete_string(Handle(boxed));
  return text;
}

inline void take_list(Boxed boxed, std::vector<Boxed>& items) {
  size_t size;
  check(torch.torch_list_size(Handle(boxed), &size));
  for (size_t n = 0; n < size; n++) check(torch.torch_list_get_item(Handle(boxed), n, &items.emplace_back()));
  torch.torch_delete_list(Handle(boxed));
}

// There is a number for each argument. A tensor's says whether it is there, or is None.
class FromOp final : public Arguments {
 public:
  FromOp(Boxed inputs, Boxed results, Boxed given_numbers) {
    tensors.reserve(32);
    numbers.reserve(32);
    take_list(inputs, tensors);
    take_list(results, tensors);
    take_list(given_numbers, numbers);
    std::uint32_t count;
    check(torch.torch_get_num_threads(&count));
    threads = int(count);
  }

  FromOp(const FromOp&) = delete;
  ~FromOp() {
    for (Boxed x : tensors) torch.aoti_torch_delete_tensor_object(Handle(x));
  }

  size_t left() const override { return numbers.size() - next; }

  double number() override {
    double x;
    std::memcpy(&x, &numbers.at(next++), sizeof(x));
    return x;
  }

  Tensor tensor() override { return number() ? read(Handle(tensors.at(next_tensor++))) : Tensor{}; }

  Tensor dense_copy() override {
    const Handle given = Handle(tensors[next_tensor - 1]);
    Tensor like = read(given);
    for (int axis = 0; axis < like.axes; axis++) like.strides[axis] = like.numel(axis + 1);
    const Handle copy = new_tensor(like, dtype_of(given));
    check(torch.aoti_torch_copy_(copy, given, false));
    return read(copy);
  }

  void run(Index bytes, const std::function<void(char*)>& kernel) override {
    const Tensor like{nullptr, 1, {bytes + 1}, {1}};
    char* const start = bytes ? read(new_tensor(like, torch.aoti_torch_dtype_uint8())).data<char>() : nullptr;
    prefer_huge_pages(start, bytes);
    kernel(start);
  }

 private:
  static std::int32_t dtype_of(Handle x) {
    std::int32_t dtype;
    check(torch.aoti_torch_get_dtype(x, &dtype));
    return dtype;
  }

  static Tensor read(Handle given) {
    Tensor x;
    Index axes, *sizes, *strides;
    check(torch.aoti_torch_get_dim(given, &axes) || torch.aoti_torch_get_sizes(given, &sizes) ||
          torch.aoti_torch_get_strides(given, &strides) || torch.aoti_torch_get_data_ptr(given, &x.numbers));
    require(axes <= 5, "a tensor has too many axes");
    for (; x.axes < axes; x.axes++) x.sizes[x.axes] = sizes[x.axes], x.strides[x.axes] = strides[x.axes];
    x.itemsize = Index(torch.aoti_torch_dtype_element_size(dtype_of(given)));
    return x;
  }

  Handle new_tensor(const Tensor& like, std::int32_t dtype) {
    Handle x;
    check(torch.aoti_torch_empty_strided(like.axes, like.sizes, like.strides, dtype, torch.aoti_torch_device_type_cpu(),
                                         0, &x));
    tensors.push_back(Boxed(x));
    return x;
  }

  std::vector<Boxed> tensors, numbers;
  size_t next = 0, next_tensor = 0;
};

}  // namespace capsroute::binding
