// Compiled once for each instruction set. CAPSROUTE_ISA names its namespace, so that the linker
// cannot lend one set's inline functions to another. For the same reason the headers below use no
// templates of the standard library that generate code.
#include "agreement.h"
#include "backward.h"
#include "forward.h"

namespace capsroute::CAPSROUTE_ISA {

const Kernels kernels = {forward_workspace,   forward, backward_workspace, backward,
                         agreement_workspace, agree,   undo_agreement};

}  // namespace capsroute::CAPSROUTE_ISA
