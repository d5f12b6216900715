// The Python module of the CPU kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "../words.h"
#include "kernels.h"

namespace py = pybind11;

namespace capsroute {
namespace {

struct InstructionSet { std::string name; const Kernels* kernels; };

// Those that this processor runs, the fastest first.
std::vector<InstructionSet> supported_sets() {
  std::vector<InstructionSet> sets;
#if defined(CAPSROUTE_GENERIC_VECTORS)  // for tests: the wide code, built from narrow instructions
  sets = {{"avx512", &avx512::kernels}, {"avx2", &avx2::kernels}};
#elif defined(CAPSROUTE_X86)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    sets.push_back({"avx512", &avx512::kernels});
  if (has_avx2) sets.push_back({"avx2", &avx2::kernels});
#endif
  sets.push_back({"portable", &portable::kernels});
  return sets;
}

Problem make_problem(const Words<8>& sizes, const OptionValues& options, const Words<12>& inputs,
                     const Words<5>& tape, int threads) {
  return {from_words<Sizes>(sizes), from_values(options), from_words<Inputs>(inputs),
          from_words<Tape>(tape), threads};
}

}  // namespace
}  // namespace capsroute

PYBIND11_MODULE(cpu, module) {
  using namespace capsroute;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;

  py::class_<InstructionSet>(module, "InstructionSet", py::module_local())
      .def_readonly("name", &InstructionSet::name)
      .def("forward_workspace", [](const InstructionSet& set, const Words<8>& sizes, int threads) {
        return set.kernels->forward_workspace(from_words<Sizes>(sizes), threads);
      })
      .def("backward_workspace", [](const InstructionSet& set, const Words<8>& sizes, int threads) {
        return set.kernels->backward_workspace(from_words<Sizes>(sizes), threads);
      })
      .def("forward",
           [](const InstructionSet& set, const Words<8>& sizes, const OptionValues& options,
              const Words<12>& inputs, const Words<5>& tape, int threads, Index out, Index workspace) {
             set.kernels->forward(make_problem(sizes, options, inputs, tape, threads), Word{out},
                                  Word{workspace});
           },
           WithoutGil())
      .def("backward",
           [](const InstructionSet& set, const Words<8>& sizes, const OptionValues& options,
              const Words<12>& inputs, const Words<5>& tape, int threads, Index d_out,
              const Words<7>& gradients, Index workspace) {
             set.kernels->backward(make_problem(sizes, options, inputs, tape, threads), Word{d_out},
                                   from_words<Gradients>(gradients), Word{workspace});
           },
           WithoutGil())
      .def("agreement_workspace", [](const InstructionSet& set, const Words<15>& votes, int threads) {
        return set.kernels->agreement_workspace(from_words<Votes>(votes), threads);
      })
      .def("agree",
           [](const InstructionSet& set, const Words<15>& votes, int threads, Index out, Index workspace) {
             set.kernels->agree(from_words<Votes>(votes), threads, Word{out}, Word{workspace});
           },
           WithoutGil())
      .def("undo_agreement",
           [](const InstructionSet& set, const Words<15>& votes, int threads, Index d_out, Index d_votes,
              Index d_logits, Index workspace) {
             set.kernels->undo_agreement(from_words<Votes>(votes), threads, Word{d_out}, Word{d_votes},
                                         Word{d_logits}, Word{workspace});
           },
           WithoutGil());

  module.def("instruction_sets", supported_sets);
  module.def("prefer_huge_pages", [](Index start, Index bytes) { prefer_huge_pages(Word{start}, bytes); });
}
