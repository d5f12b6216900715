// Compiled once for each instruction set. CAPSROUTE_ISA names its namespace, so that the linker
// cannot lend one set's inline functions to another. For the same reason the headers below use no
// templates of the standard library that generate code.
#include "context/backward.h"
#include "context/forward.h"
#ifndef CAPSROUTE_BFLOAT16
#include "agreement/per_pair.h"
#include "agreement/shared.h"
#include "agreement/votes.h"
#endif

namespace capsroute::CAPSROUTE_ISA {

const Kernels kernels = {
    forward_workspace, forward, backward_workspace, backward,
#ifndef CAPSROUTE_BFLOAT16
    {given::workspace, given::run}, {shared::workspace, shared::run}, {paired::workspace, paired::run},
#endif
};

}  // namespace capsroute::CAPSROUTE_ISA
