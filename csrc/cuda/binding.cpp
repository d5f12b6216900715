// The Python module of the CUDA kernels.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>

#include "../words.h"
#include "kernels.h"

namespace capsroute::gpu {
namespace {

using PlaceValues = std::tuple<bool, int, Index>;

Problem make_problem(const Words<8>& sizes, const OptionValues& options, const Words<12>& inputs,
                     const Words<10>& tape) {
  return {from_words<Sizes>(sizes), from_values(options), from_words<InputsOf<Bits>>(inputs),
          from_words<Tape>(tape)};
}

Place make_place(const PlaceValues& values) {
  const auto [is_bfloat16, device, stream] = values;
  return {is_bfloat16, device, Word{stream}};
}

void check(const char* error) {
  if (error) throw std::runtime_error(std::string("A CUDA kernel of capsroute failed: ") + error);
}

}  // namespace
}  // namespace capsroute::gpu

PYBIND11_MODULE(cuda, module) {
  using namespace capsroute;
  using namespace capsroute::gpu;
  using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;

  module.def("probe", probe);
  module.def("forward",
             [](const Words<8>& sizes, const OptionValues& options, const Words<12>& inputs,
                const Words<10>& tape, Index out, const PlaceValues& place) {
               check(forward(make_problem(sizes, options, inputs, tape), Word{out}, make_place(place)));
             },
             WithoutGil());
  module.def("backward",
             [](const Words<8>& sizes, const OptionValues& options, const Words<12>& inputs,
                const Words<10>& tape, const Words<12>& gradients, const PlaceValues& place) {
               check(backward(make_problem(sizes, options, inputs, tape),
                              from_words<Gradients>(gradients), make_place(place)));
             },
             WithoutGil());
}
