// The Python module of the CUDA kernels.
#include <stdexcept>
#include <string>
#include <string_view>

#include "../structs.h"
#include "kernels.h"

namespace capsroute::gpu {

namespace {

Plan plan_named(std::string_view name) {
  if (name == "cuda.streamed") return Plan::kStreamed;
  if (name == "cuda.resident") return Plan::kResident;
  if (name == "cuda.paired") return Plan::kPaired;
  throw py::value_error("There is no plan " + std::string(name));
}

Problem make_problem(const py::dict& sizes, const py::dict& options, const py::dict& inputs, const py::dict& tape) {
  return {from_dict<Sizes>(sizes), from_dict<Options>(options), from_dict<InputsOf<Bits>>(inputs),
          from_dict<Tape>(tape)};
}

template <class Launcher, class... Arguments> void run(Launcher launcher, const Arguments&... arguments) {
  const py::gil_scoped_release without_gil;
  if (const char* error = launcher(arguments...))
    throw std::runtime_error(std::string("A CUDA kernel of capsroute failed: ") + error);
}

}  // namespace
}  // namespace capsroute::gpu

PYBIND11_MODULE(cuda, module) {
  using namespace capsroute;
  using namespace capsroute::gpu;
  using Dict = const py::dict&;

  module.attr("SCORE_PADDING") = kScorePadding;
  module.attr("TILE_ROWS") = kRows;
  module.attr("WIDEST_RESIDENT") = kWidestResident;
  module.def("probe", probe);
  module.def("forward",
             [](std::string_view plan, Dict sizes, Dict options, Dict inputs, Dict tape, py::handle out, Dict place) {
               run(forward, plan_named(plan), make_problem(sizes, options, inputs, tape), from_python<Bits*>(out),
                   from_dict<Place>(place));
             });
  module.def("backward",
             [](std::string_view plan, Dict sizes, Dict options, Dict inputs, Dict tape, Dict gradients, Dict place) {
               run(backward, plan_named(plan), make_problem(sizes, options, inputs, tape),
                   from_dict<Gradients>(gradients), from_dict<Place>(place));
             });
}
