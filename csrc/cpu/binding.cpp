// The Python module of the CPU kernels.
#include <pybind11/stl.h>

#include <map>
#include <mutex>

#include "agreement/binding.h"
#include "context/binding.h"
#include "from_op.h"
#include "from_python.h"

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
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    sets.push_back({"avx512", &avx512::kernels});
#ifdef CAPSROUTE_HAS_BFLOAT16
  // On Intel's processors that instruction does less in a cycle than multiply-adds in float32 do.
  if (!sets.empty() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512bf16"))
    sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(),
                {"avx512_bf16", &avx512::kernels, &avx512_bf16::kernels});
#endif
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#endif
  sets.push_back({"portable", &portable::kernels});
  return sets;
}

void launch(const InstructionSet& set, std::string_view kernel, Arguments& given) {
  static const std::map<std::string_view, void (*)(const InstructionSet&, Arguments&)> bindings = {
      {"context", context<false>},
      {"context_backward", context<true>},
      {"statistics", statistics},
      {"given_votes", agreement<&Kernels::given_votes, false>},
      {"given_votes_backward", agreement<&Kernels::given_votes, true>},
      {"shared_weights", agreement<&Kernels::shared_weights, false>},
      {"shared_weights_backward", agreement<&Kernels::shared_weights, true>},
      {"paired_weights", agreement<&Kernels::paired_weights, false>},
      {"paired_weights_backward", agreement<&Kernels::paired_weights, true>},
      {"across_samples", agreement<&Kernels::across_samples, false>},
      {"across_samples_backward", agreement<&Kernels::across_samples, true>},
      {"one_iteration", agreement<&Kernels::one_iteration, false>},
      {"one_iteration_backward", agreement<&Kernels::one_iteration, true>},
      {"samples_last", agreement<&Kernels::samples_last, false>},
      {"samples_last_backward", agreement<&Kernels::samples_last, true>},
      {"own_given_votes", own_votes<&Kernels::given_votes, false>},
      {"own_given_votes_backward", own_votes<&Kernels::given_votes, true>},
      {"own_shared_weights", own_votes<&Kernels::shared_weights, false>},
      {"own_shared_weights_backward", own_votes<&Kernels::shared_weights, true>},
      {"own_across_samples", own_votes<&Kernels::across_samples, false>},
      {"own_across_samples_backward", own_votes<&Kernels::across_samples, true>}};
  bindings.at(kernel)(set, given);
}

// The op's calls by the name of their plan, until Python takes them.
std::map<std::string, Index> counts;
std::mutex counting;

// See capsroute/runtime/cpu.py for its schema.
void launch_from_op(Boxed* stack, std::uint64_t, std::uint64_t) {
  static const std::vector<InstructionSet> sets = supported_sets();
  FromOp given(stack[3], stack[4], stack[5]);
  const std::string name = take_text(stack[0]), kernel = take_text(stack[1]), plan = take_text(stack[2]);
  const auto set = std::find_if(sets.begin(), sets.end(), [&](const InstructionSet& x) { return x.name == name; });
  require(set != sets.end(), "this graph was compiled for another processor");
  launch(*set, kernel, given);
  const std::lock_guard lock(counting);
  if (!plan.empty()) counts[plan]++;
}

// `find` gives the address of each of PyTorch's functions.
void register_op(const py::function& find) {
  py::dict found;
  for (py::handle name : interned_names<Torch>()) found[name] = find(name);
  torch = from_dict<Torch>(found);
  Handle library;
  check(torch.aoti_torch_library_init_impl("capsroute", "CPU", __FILE__, __LINE__, &library));
  check(torch.torch_library_impl(library, "launch", launch_from_op, kTorchVersion));
}

}  // namespace
}  // namespace capsroute::binding

PYBIND11_MODULE(cpu, module) {
  using namespace capsroute;
  using namespace capsroute::binding;

  py::class_<InstructionSet>(module, "InstructionSet", py::module_local())
      .def_readonly("name", &InstructionSet::name)
      .def_property_readonly("has_bfloat16_products", [](const InstructionSet& set) { return bool(set.for_bfloat16); })
      .def("launch", [](const InstructionSet& set, std::string_view kernel, const py::tuple& items) {
        FromPython given(items);
        launch(set, kernel, given);
      });

  module.attr("PADDING") = kPadding;
  module.def("instruction_sets", supported_sets);
  module.def("has_few_capsules", has_few_capsules);
  module.def("register_op", register_op);
  module.def("take_counts", [] {
    const std::lock_guard lock(counting);
    return std::exchange(counts, {});
  });
}
