// The Python module of the CPU kernels.
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "../structs.h"
#include "kernels.h"

namespace capsroute {

template <class Visit> void members(Dimensions& x, Visit visit) {
  members(static_cast<Sizes&>(x), visit), CAPSROUTE_MEMBER(Dv), CAPSROUTE_MEMBER(has_bfloat16_capsules);
}

template <class Visit> void members(Inputs& x, Visit visit) {
  members(static_cast<InputsOf<float>&>(x), visit);
  CAPSROUTE_MEMBER(bfloat16_capsules), CAPSROUTE_MEMBER(vote_weight), CAPSROUTE_MEMBER(gamma);
}

template <class Visit> void members(Tape& x, Visit visit) {
  CAPSROUTE_MEMBER(probes), CAPSROUTE_MEMBER(scores), CAPSROUTE_MEMBER(pooled), CAPSROUTE_MEMBER(gates);
  CAPSROUTE_MEMBER(votes), CAPSROUTE_MEMBER(query_norms);
}

template <class Visit> void members(Gradients& x, Visit visit) {
  CAPSROUTE_MEMBER(context), CAPSROUTE_MEMBER(capsules), CAPSROUTE_MEMBER(query_weight), CAPSROUTE_MEMBER(query_bias);
  CAPSROUTE_MEMBER(gate_weight), CAPSROUTE_MEMBER(gate_bias), CAPSROUTE_MEMBER(gram_weight), CAPSROUTE_MEMBER(vote_weight);
}

template <class Visit> void members(Agreement& x, Visit visit) {
  CAPSROUTE_MEMBER(B), CAPSROUTE_MEMBER(I), CAPSROUTE_MEMBER(J);
  CAPSROUTE_MEMBER(D), CAPSROUTE_MEMBER(K), CAPSROUTE_MEMBER(iterations);
  CAPSROUTE_MEMBER(softmax_over_outputs), CAPSROUTE_MEMBER(detach), CAPSROUTE_MEMBER(squash_output);
  CAPSROUTE_MEMBER(squash_constant), CAPSROUTE_MEMBER(inputs), CAPSROUTE_MEMBER(sample_stride);
  CAPSROUTE_MEMBER(input_stride), CAPSROUTE_MEMBER(output_stride), CAPSROUTE_MEMBER(weight);
  CAPSROUTE_MEMBER(weight_stride), CAPSROUTE_MEMBER(logits), CAPSROUTE_MEMBER(logit_stride);
  CAPSROUTE_MEMBER(input_weights), CAPSROUTE_MEMBER(mask), CAPSROUTE_MEMBER(output_mask);
  CAPSROUTE_MEMBER(sums), CAPSROUTE_MEMBER(pooled), CAPSROUTE_MEMBER(probes);
  CAPSROUTE_MEMBER(normalizers), CAPSROUTE_MEMBER(out), CAPSROUTE_MEMBER(d_out);
  CAPSROUTE_MEMBER(d_inputs), CAPSROUTE_MEMBER(d_logits), CAPSROUTE_MEMBER(d_input_weights);
  CAPSROUTE_MEMBER(d_weight), CAPSROUTE_MEMBER(threads), CAPSROUTE_MEMBER(workspace);
}

// The kernels' other pointers, so that these too come by name.
struct ForwardBuffers { float* out; char* workspace; };
struct BackwardBuffers { const float* d_out; char* workspace; };

template <class Visit> void members(ForwardBuffers& x, Visit visit) { CAPSROUTE_MEMBER(out), CAPSROUTE_MEMBER(workspace); }
template <class Visit> void members(BackwardBuffers& x, Visit visit) { CAPSROUTE_MEMBER(d_out), CAPSROUTE_MEMBER(workspace); }

namespace {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  const Kernels* for_bfloat16 = nullptr;  // with products in bfloat16

  const Kernels& guided(const Dimensions& sizes) const { return sizes.has_bfloat16_capsules && for_bfloat16 ? *for_bfloat16 : *kernels; }
};

// Those that this processor runs, the fastest first.
std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets;
#if defined(CAPSROUTE_GENERIC_VECTORS)  // for tests: the wide code, built from narrow instructions
  sets = {{"avx512", &avx512::kernels}, {"avx2", &avx2::kernels}, {"avx512_bf16", &avx512::kernels, &avx512_bf16::kernels}};
#elif defined(CAPSROUTE_X86)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    sets.push_back({"avx512", &avx512::kernels});
#ifdef CAPSROUTE_HAS_BFLOAT16
  // On Intel's processors that instruction does less in a cycle than multiply-adds in float32 do.
  if (!sets.empty() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512bf16"))
    sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(), {"avx512_bf16", &avx512::kernels, &avx512_bf16::kernels});
#endif
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#endif
  sets.push_back({"portable", &portable::kernels});
  return sets;
}

Problem make_problem(const py::dict& sizes, const py::dict& options, const py::dict& inputs, const py::dict& tape,
                     int threads) {
  return {from_dict<Dimensions>(sizes), from_dict<Options>(options), from_dict<Inputs>(inputs), from_dict<Tape>(tape), threads};
}

template <class Kernel, class... Arguments> void run(Kernel kernel, const Arguments&... arguments) {
  const py::gil_scoped_release without_gil;
  kernel(arguments...);
}

}  // namespace
}  // namespace capsroute

PYBIND11_MODULE(cpu, module) {
  using namespace capsroute;
  using Set = const InstructionSet&;
  using Dict = const py::dict&;

  py::class_<AgreementKernel>(module, "AgreementKernel", py::module_local())
      .def("workspace", [](const AgreementKernel& kernel, Dict call) { return kernel.workspace(from_dict<Agreement>(call)); })
      .def("run", [](const AgreementKernel& kernel, Dict call) { run(kernel.run, from_dict<Agreement>(call)); });

  py::class_<InstructionSet>(module, "InstructionSet", py::module_local())
      .def_readonly("name", &InstructionSet::name)
      .def_property_readonly("has_bfloat16_products", [](Set set) { return set.for_bfloat16 != nullptr; })
      .def("forward_workspace", [](Set set, Dict given, int threads) {
        const auto sizes = from_dict<Dimensions>(given);
        return set.guided(sizes).forward_workspace(sizes, threads);
      })
      .def("backward_workspace", [](Set set, Dict given, int threads) {
        const auto sizes = from_dict<Dimensions>(given);
        return set.guided(sizes).backward_workspace(sizes, threads);
      })
      .def("forward", [](Set set, Dict sizes, Dict options, Dict inputs, Dict tape, int threads, Dict buffers) {
        const auto [out, workspace] = from_dict<ForwardBuffers>(buffers);
        const Problem problem = make_problem(sizes, options, inputs, tape, threads);
        run(set.guided(problem.sizes).forward, problem, out, workspace);
      })
      .def("backward", [](Set set, Dict sizes, Dict options, Dict inputs, Dict tape, int threads, Dict gradients, Dict buffers) {
        const auto [d_out, workspace] = from_dict<BackwardBuffers>(buffers);
        const Problem problem = make_problem(sizes, options, inputs, tape, threads);
        run(set.guided(problem.sizes).backward, problem, d_out, from_dict<Gradients>(gradients), workspace);
      })
      .def_property_readonly("given_votes", [](Set set) { return set.kernels->given_votes; })
      .def_property_readonly("shared_weights", [](Set set) { return set.kernels->shared_weights; })
      .def_property_readonly("paired_weights", [](Set set) { return set.kernels->paired_weights; });

  module.attr("PADDING") = kPadding;
  module.def("instruction_sets", supported_sets);
  module.def("prefer_huge_pages", [](py::handle start, Index bytes) { prefer_huge_pages(from_python<void*>(start), bytes); });
}
