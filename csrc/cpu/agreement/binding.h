// Routing by agreement, from Python's `Call` to a kernel and back, in one crossing.
// Tensors are used through their Python methods alone, so no PyTorch header is needed.
#pragma once

#include "../../structs.h"
#include "../kernels.h"

// An attribute whose name is interned once.
#define CAPSROUTE_GET(object, name)                                       \
  py::getattr(object, [] {                                                \
    static const py::handle interned = PyUnicode_InternFromString(#name); \
    return interned;                                                      \
  }())

namespace capsroute::binding {

struct Tensor {
  py::object object;
  int axes = 0;
  Index sizes[5] = {}, strides[5] = {};
  bool is_bfloat16 = false;

  explicit Tensor(py::object given) : object(std::move(given)) {
    if (object.is_none()) return;
    const py::tuple shape = CAPSROUTE_GET(object, shape), stride = CAPSROUTE_GET(object, stride)();
    if ((axes = int(shape.size())) > 5) throw py::value_error("a tensor has too many axes");
    for (int axis = 0; axis < axes; axis++) {
      sizes[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(shape.ptr(), axis));
      strides[axis] = PyLong_AsLongLong(PyTuple_GET_ITEM(stride.ptr(), axis));
    }
    is_bfloat16 = PyLong_AsLong(CAPSROUTE_GET(object, itemsize).ptr()) == 2;
  }

  Index numel(int first = 0) const { return first == axes ? 1 : sizes[first] * numel(first + 1); }
  Index last(int back = 0) const { return sizes[axes - 1 - back]; }
  template <class T = float> T* data() const { return from_python<T*>(object); }

  bool is_dense(int first = 0) const {
    for (int axis = first; axis < axes; axis++)
      if (sizes[axis] > 1 && strides[axis] != numel(axis + 1)) return false;
    return true;
  }

  Tensor contiguous() const { return is_dense() ? *this : Tensor(CAPSROUTE_GET(object, contiguous)()); }

  Array array() const {
    return {data<void>(), is_bfloat16, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1], strides[2]}};
  }

  // A new tensor on this one's device, with its dtype unless another is given.
  // PyTorch parses sizes three times as fast one by one as in a tuple.
  py::object new_empty(const py::tuple& shape, py::handle dtype = {}) const {
    py::dict options;
    if (dtype) options["dtype"] = dtype;
    PyObject* made =
        PyObject_Call(CAPSROUTE_GET(object, new_empty).ptr(), shape.ptr(), dtype ? options.ptr() : nullptr);
    if (!made) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(made);
  }

  py::tuple shape() const {
    py::tuple all(axes);
    for (int axis = 0; axis < axes; axis++) all[axis] = sizes[axis];
    return all;
  }
};

inline py::handle torch_attribute(const char* name) {
  return py::object(py::module_::import("torch").attr(name)).release();
}

inline int thread_count() {
  static const py::handle get = torch_attribute("get_num_threads");
  return get().cast<int>();
}

inline float* fresh(const py::object& tensor, Index bytes) {
  float* data = from_python<float*>(tensor);
  prefer_huge_pages(data, bytes);
  return data;
}

// It holds any dense copies for as long as the kernel reads them.
class Call {
 public:
  Call(const AgreementKernel& kernel, py::handle call, const py::sequence& tape)
      : kernel(kernel), inputs(CAPSROUTE_GET(call, inputs)),
        logits(Tensor(CAPSROUTE_GET(call, initial_logits)).contiguous()),
        input_weights(Tensor(CAPSROUTE_GET(call, input_weights)).contiguous()),
        weight(Tensor(CAPSROUTE_GET(call, weight)).contiguous()), bias(Tensor(CAPSROUTE_GET(call, bias)).contiguous()),
        mask(Tensor(CAPSROUTE_GET(call, mask)).contiguous()),
        output_mask(Tensor(CAPSROUTE_GET(call, output_mask)).contiguous()) {
    x.iterations = CAPSROUTE_GET(call, iterations).cast<Index>();
    x.softmax_over_outputs = CAPSROUTE_GET(call, softmax_over_outputs).cast<bool>();
    x.detach = CAPSROUTE_GET(call, detach).cast<bool>();
    x.squash_output = CAPSROUTE_GET(call, squash_output).cast<bool>();
    x.squash_constant = CAPSROUTE_GET(call, squash_constant).cast<float>();
    x.accumulate = CAPSROUTE_GET(call, accumulate).cast<bool>();
    x.cosine = CAPSROUTE_GET(call, cosine).cast<bool>();
    x.channels_last = CAPSROUTE_GET(call, channels_last).cast<bool>();
    x.threads = thread_count();
    read_inputs();
    if (weight.axes) x.J = weight.last(2), x.D = weight.last(1);
    if (logits.axes) x.J = logits.last();
    x.weight = weight.data();
    x.weight_stride = weight.axes == 4 || weight.sizes[0] > 1 ? x.D * x.K : 0;
    x.has_bfloat16_weight = weight.is_bfloat16;
    x.logits = logits.data();
    x.logit_stride = logits.axes == 3 ? x.I * x.J : 0;
    x.has_bfloat16_logits = logits.is_bfloat16;
    x.input_weights = input_weights.data();
    x.bias = bias.data();
    if (bias.is_bfloat16 || input_weights.is_bfloat16) throw py::type_error("bias and input_weights must be float32");
    x.mask = mask.data<std::uint8_t>();
    x.output_mask = output_mask.data<std::uint8_t>();
    float** parts[] = {&x.sums, tape.size() == 2 ? &x.normalizers : &x.pooled, &x.probes};
    for (size_t n = 0; n < tape.size() && n < 3; n++) {
      kept[n] = CAPSROUTE_GET(py::object(tape[n]), contiguous)();
      *parts[n] = fresh(kept[n], CAPSROUTE_GET(kept[n], nbytes).cast<Index>());
    }
  }

  py::object forward() {
    const Index pictures = inputs.sizes[0];
    const py::tuple shape = inputs.axes < 5   ? py::tuple(py::make_tuple(x.B, x.J, x.D))
                            : x.channels_last ? py::tuple(py::make_tuple(pictures, x.J, x.places, x.D))
                                              : py::tuple(py::make_tuple(pictures, x.J, x.D, x.places));
    const py::object out = inputs.new_empty(shape);
    x.out = fresh(out, x.B * x.J * x.D * (inputs.is_bfloat16 ? 2 : 4));
    run();
    return out;
  }

  py::list backward(py::object given, bool with_logits) {
    const Tensor d_out = Tensor(std::move(given)).contiguous();
    if (d_out.is_bfloat16 != inputs.is_bfloat16) throw py::type_error("d_out must have the dtype of the inputs");
    x.d_out = d_out.data();
    py::list found;
    const py::object none = inputs.new_empty(py::make_tuple(0));
    const auto gradient_of = [&](const Tensor& leaf, bool is_wanted = true) -> float* {
      const bool has_one = leaf.axes && is_wanted;
      const py::object gradient = has_one ? leaf.new_empty(leaf.shape()) : none;
      found.append(gradient);
      return has_one ? fresh(gradient, leaf.numel() * (leaf.is_bfloat16 ? 2 : 4)) : nullptr;
    };
    x.d_inputs = gradient_of(inputs);
    x.d_logits = gradient_of(logits, with_logits);
    x.d_input_weights = gradient_of(input_weights);
    x.d_weight = gradient_of(weight);
    x.d_bias = gradient_of(bias);
    run();
    return found;
  }

 private:
  void read_inputs() {
    const bool is_staged = weight.axes == 4 && inputs.is_bfloat16;
    if (is_staged || (!kernel.takes_any_strides && !inputs.is_dense(inputs.axes - 1))) inputs = inputs.contiguous();
    const int place = inputs.axes < 5 ? -1 : x.channels_last ? 2 : 4, output = place == 2 ? 3 : 2;
    const int feature = place == 4 ? 3 : inputs.axes - 1;
    x.places = place < 0 ? 1 : inputs.sizes[place];
    x.place_stride = place < 0 ? 0 : inputs.strides[place];
    x.B = inputs.sizes[0] * x.places;
    x.I = inputs.sizes[1];
    x.J = inputs.axes > 3 ? inputs.sizes[output] : 1;
    x.D = x.K = inputs.sizes[feature];
    x.inputs = inputs.data();
    x.has_bfloat16_inputs = inputs.is_bfloat16;
    x.sample_stride = is_staged ? x.I * x.K : inputs.strides[0];
    x.input_stride = is_staged ? x.K : inputs.strides[1];
    x.shares_votes = inputs.axes == 3 && !weight.axes;
    x.output_stride = inputs.axes > 3 ? inputs.strides[output] : 0;
    x.feature_stride = inputs.strides[feature];
  }

  void run() {
    const Index bytes = kernel.workspace(x);
    const py::object workspace = inputs.new_empty(py::make_tuple(bytes / (inputs.is_bfloat16 ? 2 : 4) + 1));
    x.workspace = reinterpret_cast<char*>(fresh(workspace, bytes));
    const py::gil_scoped_release without_gil;
    kernel.run(x);
  }

  const AgreementKernel& kernel;
  Tensor inputs;
  const Tensor logits, input_weights, weight, bias, mask, output_mask;
  py::object kept[3];
  Agreement x{};
};

// The sum of [B, I, ...] over I, in float32. Where the samples are last in memory, they stay there.
inline py::object sum_inputs(const Kernels& kernels, py::object given) {
  static const py::handle float32 = torch_attribute("float32");
  Tensor x(std::move(given));
  const Index B = x.sizes[0], J = x.sizes[2], D = x.sizes[3];
  const bool is_turned =
      x.axes == 4 && B > 1 && x.strides[0] == 1 && (D == 1 || x.strides[3] == B) && (J == 1 || x.strides[2] == D * B);
  if (!is_turned && !x.is_dense(2)) x = x.contiguous();
  const py::tuple shape = x.axes == 4 ? py::tuple(py::make_tuple(B, J, D)) : py::tuple(py::make_tuple(B, J));
  const py::object out = !is_turned ? x.new_empty(shape, x.is_bfloat16 ? float32 : py::handle())
                                    : CAPSROUTE_GET(x.object, new_empty_strided)(shape, py::make_tuple(1, D * B, B),
                                                                                 py::arg("dtype") = float32);
  const Array rows{x.data<void>(),
                   x.is_bfloat16,
                   {is_turned ? 1 : B, x.sizes[1], x.numel(2) * (is_turned ? B : 1)},
                   {x.strides[0], x.strides[1], 1}};
  float* const sums = fresh(out, B * x.numel(2) * 4);
  const int threads = thread_count();
  {
    const py::gil_scoped_release without_gil;
    kernels.sum_inputs(rows, sums, threads);
  }
  return out;
}

// squash(s) of [B, J, D] in float32, dense and in that dtype. With d_v it is the gradient, laid out as s is.
// s is dense, or as `sum_inputs` leaves it. Unless it is kept, the result may take its place.
inline py::object squash(const Kernels& kernels, py::object given, py::object d_v, float k, py::handle dtype, bool is_kept) {
  static const py::handle empty_like = torch_attribute("empty_like"), float32 = torch_attribute("float32");
  const Tensor s(std::move(given)), gradient = s.is_dense() ? Tensor(std::move(d_v)).contiguous() : Tensor(std::move(d_v));
  if (s.axes != 3 || s.last() > kWidestRow) throw py::value_error("s must have three axes, and rows that fit");
  const bool is_wide = dtype.is(float32);
  const Tensor out = !is_kept && is_wide && s.is_dense() ? s : Tensor(gradient.axes ? empty_like(s.object)
                                 : s.new_empty(s.shape(), is_wide ? py::handle() : dtype));
  const Array arrays[] = {s.array(), gradient.array(), out.array()};
  prefer_huge_pages(arrays[2].numbers, out.numel() * (out.is_bfloat16 ? 2 : 4));
  const int threads = thread_count();
  {
    const py::gil_scoped_release without_gil;
    kernels.squash(arrays[0], arrays[1], arrays[2], k, threads);
  }
  return out.object;
}

// The votes [..., J, D] of x [..., K], from weights [J, D, K] or [I, J, D, K].
class Linear {
 public:
  Linear(const Kernels& kernels, py::object given, py::object weight)
      : kernels(kernels), x(Tensor(std::move(given)).contiguous()), W(Tensor(std::move(weight)).contiguous()),
        I(W.axes == 4 ? W.sizes[0] : 1), M(W.last(2) * W.last(1)), K(W.last()), B(x.numel() / (I * K)) {}

  py::object forward(bool sums) const {
    static const py::handle float32 = torch_attribute("float32");
    py::tuple shape(sums ? 3 : x.axes + 1);
    for (int axis = 0, axes = int(shape.size()); axis < axes; axis++)
      shape[axis] = axis < axes - 2 ? x.sizes[axis] : W.last(axes - axis);
    const py::object y = x.new_empty(shape, x.is_bfloat16 ? float32 : py::handle());
    const Array arrays[] = {of_inputs(x.data()), of_weights(W.data()),
                            of_votes(fresh(y, B * (sums ? 1 : I) * M * 4), sums)};
    {
      const py::gil_scoped_release without_gil;
      kernels.linear(arrays[0], arrays[1], arrays[2], threads);
    }
    return y;
  }

  py::tuple backward(py::object given, bool with_x, bool with_weight) const {
    const Tensor d_y = Tensor(std::move(given)).contiguous();
    const py::object d_x = with_x ? x.new_empty(x.shape()) : py::none();
    const py::object d_W = with_weight ? W.new_empty(W.shape()) : py::none();
    const Array factors = of_votes(d_y.data(), d_y.axes <= x.axes);
    const Array inputs[] = {of_inputs(x.data()), of_inputs(fresh(d_x, x.numel() * (x.is_bfloat16 ? 2 : 4)))};
    const Array weights[] = {of_weights(W.data()), of_weights(fresh(d_W, W.numel() * (W.is_bfloat16 ? 2 : 4)))};
    {
      const py::gil_scoped_release without_gil;
      if (with_x) kernels.linear_gradient(factors, weights[0], inputs[1], false, threads);
      if (with_weight) kernels.linear_gradient(factors, inputs[0], weights[1], true, threads);
    }
    return py::make_tuple(d_x, d_W);
  }

 private:
  Array of_inputs(float* numbers) const { return {numbers, x.is_bfloat16, {B, I, K}, {I * K, K, 1}}; }
  Array of_weights(float* numbers) const { return {numbers, W.is_bfloat16, {M, I, K}, {K, M * K, 1}}; }
  Array of_votes(float* numbers, bool sums) const {
    return {numbers, false, {B, I, M}, {sums ? M : I * M, sums ? 0 : M, 1}};
  }

  const Kernels& kernels;
  const Tensor x, W;
  const Index I, M, K, B;
  const int threads = thread_count();
};

}  // namespace capsroute::binding
