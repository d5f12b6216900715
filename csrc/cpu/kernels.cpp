// Compiled once for each instruction set. CAPSROUTE_ISA names its namespace, so that the linker
// cannot lend one set's inline functions to another. For the same reason the headers below use no
// templates of the standard library that generate code.
#include "backward.h"
#include "forward.h"

namespace capsroute::CAPSROUTE_ISA {

const Kernels kernels = {forward_workspace, forward, backward_workspace, backward};

}  // namespace capsroute::CAPSROUTE_ISA
