// The Python module of the CPU kernels.
#include <pybind11/stl.h>

#include <map>

#include "agreement/binding.h"
#include "context/binding.h"
#include "linear_binding.h"
#include "signature.h"

namespace capsroute::binding {
namespace {

// Those that this processor runs, the fastest first.
std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets;
#if defined(CAPSROUTE_GENERIC_VECTORS)  // for tests: the wide code, built from narrow instructions
  sets = {
      {"avx512", &avx512::kernels}, {"avx2", &avx2::kernels}, {"avx512_bf16", &avx512::kernels, &avx512_bf16::kernels}};
#elif defined(CAPSROUTE_X86)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
    sets.push_back({"avx512", &avx512::kernels});
#ifdef CAPSROUTE_HAS_BFLOAT16
  // On Intel's processors that instruction does less in a cycle than multiply-adds in float32 do.
  if (!sets.empty() && __builtin_cpu_supports("avx512bf16"))
    sets.insert(is_amd() ? sets.begin() : sets.end(), {"avx512_bf16", &avx512::kernels, &avx512_bf16::kernels});
#endif
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#endif
  sets.push_back({"portable", &portable::kernels});
  return sets;
}

void launch(const InstructionSet& set, std::string_view kernel, const py::tuple& items) {
  static const std::map<std::string_view, void (*)(const InstructionSet&, Arguments&)> bindings = {
      {"context", context<false>},
      {"context_backward", context<true>},
      {"statistics", statistics},
      {"linear", linear},
      {"linear_backward", linear_backward},
      {"given_votes", agreement<&Kernels::given_votes, false>},
      {"given_votes_backward", agreement<&Kernels::given_votes, true>},
      {"shared_weights", agreement<&Kernels::shared_weights, false>},
      {"shared_weights_backward", agreement<&Kernels::shared_weights, true>},
      {"paired_weights", agreement<&Kernels::paired_weights, false>},
      {"paired_weights_backward", agreement<&Kernels::paired_weights, true>},
      {"across_samples", agreement<&Kernels::across_samples, false>},
      {"across_samples_backward", agreement<&Kernels::across_samples, true>},
      {"across_outputs", agreement<&Kernels::across_outputs, false>},
      {"across_outputs_backward", agreement<&Kernels::across_outputs, true>},
      {"few_inputs", agreement<&Kernels::few_inputs, false>},
      {"few_inputs_backward", agreement<&Kernels::few_inputs, true>},
      {"one_iteration", agreement<&Kernels::one_iteration, false>},
      {"one_iteration_backward", agreement<&Kernels::one_iteration, true>},
      {"samples_last", agreement<&Kernels::samples_last, false>},
      {"samples_last_backward", agreement<&Kernels::samples_last, true>},
      {"own_given_votes", own_votes<&Kernels::given_votes, false>},
      {"own_given_votes_backward", own_votes<&Kernels::given_votes, true>},
      {"own_shared_weights", own_votes<&Kernels::shared_weights, false>},
      {"own_shared_weights_backward", own_votes<&Kernels::shared_weights, true>},
      {"own_across_outputs", own_votes<&Kernels::across_outputs, false>},
      {"own_across_outputs_backward", own_votes<&Kernels::across_outputs, true>},
      {"own_few_inputs", own_votes<&Kernels::few_inputs, false>},
      {"own_few_inputs_backward", own_votes<&Kernels::few_inputs, true>},
      {"own_across_samples", own_votes<&Kernels::across_samples, false>},
      {"own_across_samples_backward", own_votes<&Kernels::across_samples, true>}};
  Arguments given(items);
  bindings.at(kernel)(set, given);
}

}  // namespace
}  // namespace capsroute::binding

PYBIND11_MODULE(cpu, module) {
  using namespace capsroute;
  using namespace capsroute::binding;

  tensors = &dlpack::api_of_pytorch();
  const py::module_ torch = py::module_::import("torch");
  get_num_threads = py::object(torch.attr("get_num_threads")).release();
  tensor_type = py::object(torch.attr("Tensor")).release();
  parameter_type = py::object(torch.attr("nn").attr("Parameter")).release();

  py::class_<InstructionSet>(module, "InstructionSet", py::module_local())
      .def_readonly("name", &InstructionSet::name)
      .def_property_readonly("has_bfloat16_products", [](const InstructionSet& set) { return bool(set.for_bfloat16); })
      .def("launch", launch);

  module.attr("PADDING") = kPadding;
  module.attr("IS_AMD") = is_amd();
  module.def("instruction_sets", supported_sets);
  module.def("has_few_capsules", has_few_capsules);
  module.def("signature", signature);
}
