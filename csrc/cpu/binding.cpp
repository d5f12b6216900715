// The Python module of the CPU kernels.
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "../structs.h"
#include "agreement/binding.h"
#include "kernels.h"

namespace capsroute {

// The kernels' other pointers, so that these too come by name.
struct ForwardBuffers {
  float* out;
  char* workspace;
  CAPSROUTE_MEMBERS(out, workspace)
};
struct BackwardBuffers {
  const float* d_out;
  char* workspace;
  CAPSROUTE_MEMBERS(d_out, workspace)
};

namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  const Kernels* for_bfloat16 = nullptr;  // with products in bfloat16

  const Kernels& guided(const Dimensions& sizes) const {
    return sizes.has_bfloat16_capsules && for_bfloat16 ? *for_bfloat16 : *kernels;
  }
};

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

using Set = const InstructionSet&;
using Dict = const py::dict&;

Problem make_problem(Dict sizes, Dict options, Dict inputs, Dict tape, int threads) {
  const Problem problem{from_dict<Dimensions>(sizes), from_dict<Options>(options), from_dict<Inputs>(inputs),
                        from_dict<Tape>(tape), threads};
  const Dimensions& x = problem.sizes;
  const bool fits = !x.has_projections && x.N * (x.Dm + x.Du) <= x.T * x.iterations * x.Du;
  if (problem.tape.probes && x.has_few_capsules && !fits)
    throw py::value_error("the capsules' projections do not fit the tape");
  return problem;
}

template <class Kernel, class... Arguments> void run(Kernel kernel, const Arguments&... arguments) {
  const py::gil_scoped_release without_gil;
  kernel(arguments...);
}

Index forward_workspace(Set set, Dict given, int threads) {
  const auto sizes = from_dict<Dimensions>(given);
  return set.guided(sizes).forward_workspace(sizes, threads);
}

Index backward_workspace(Set set, Dict given, int threads) {
  const auto sizes = from_dict<Dimensions>(given);
  return set.guided(sizes).backward_workspace(sizes, threads);
}

void forward(Set set, Dict sizes, Dict options, Dict inputs, Dict tape, int threads, Dict buffers) {
  const auto [out, workspace] = from_dict<ForwardBuffers>(buffers);
  const Problem problem = make_problem(sizes, options, inputs, tape, threads);
  run(set.guided(problem.sizes).forward, problem, out, workspace);
}

void backward(Set set, Dict sizes, Dict options, Dict inputs, Dict tape, int threads, Dict gradients, Dict buffers) {
  const auto [d_out, workspace] = from_dict<BackwardBuffers>(buffers);
  const Problem problem = make_problem(sizes, options, inputs, tape, threads);
  run(set.guided(problem.sizes).backward, problem, d_out, from_dict<Gradients>(gradients), workspace);
}

void statistics(Set set, py::handle capsules, Index count, Index features, float eps, py::handle out, int threads) {
  run(set.kernels->statistics, from_python<float*>(capsules), count, features, eps, from_python<float*>(out), threads);
}

}  // namespace
}  // namespace capsroute

PYBIND11_MODULE(cpu, module) {
  using namespace capsroute;

  py::class_<AgreementKernel>(module, "AgreementKernel", py::module_local())
      .def("forward", [](const AgreementKernel& kernel, py::handle call,
                         const py::sequence& tape) { return binding::Call(kernel, call, tape).forward(); })
      .def("backward", [](const AgreementKernel& kernel, py::handle call, const py::sequence& tape, py::object d_out,
                          bool with_logits) { return binding::Call(kernel, call, tape).backward(d_out, with_logits); });

  py::class_<InstructionSet>(module, "InstructionSet", py::module_local())
      .def_readonly("name", &InstructionSet::name)
      .def_property_readonly("has_bfloat16_products", [](Set set) { return set.for_bfloat16 != nullptr; })
      .def("forward_workspace", forward_workspace)
      .def("backward_workspace", backward_workspace)
      .def("forward", forward)
      .def("backward", backward)
      .def("statistics", statistics)
      .def("sum_inputs", [](Set set, py::object x) { return binding::sum_inputs(*set.kernels, x); })
      .def("squash", [](Set set, py::object s, py::object d_v, float k,
                        py::handle dtype, bool is_kept) { return binding::squash(*set.kernels, s, d_v, k, dtype, is_kept); })
      .def("linear", [](Set set, py::object x, py::object W,
                        bool sums) { return binding::Linear(*set.kernels, x, W).forward(sums); })
      .def("linear_backward",
           [](Set set, py::object x, py::object W, py::object d_y, bool with_x, bool with_weight) {
             return binding::Linear(*set.kernels, x, W).backward(d_y, with_x, with_weight);
           })
      .def_property_readonly("given_votes", [](Set set) { return set.kernels->given_votes; })
      .def_property_readonly("shared_weights", [](Set set) { return set.kernels->shared_weights; })
      .def_property_readonly("across_samples", [](Set set) { return set.kernels->across_samples; })
      .def_property_readonly("paired_weights", [](Set set) { return set.kernels->paired_weights; });

  module.attr("PADDING") = kPadding;
  module.def("instruction_sets", supported_sets);
  module.def("prefer_huge_pages",
             [](py::handle start, Index bytes) { prefer_huge_pages(from_python<void*>(start), bytes); });
}
