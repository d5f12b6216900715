// Compiled once for each instruction set. CAPSROUTE_ISA names its namespace, so that the linker
// cannot lend one set's inline functions to another. For the same reason the headers below use no
// templates of the standard library that generate code.
#include "context/backward.h"
#include "context/forward.h"
#ifndef CAPSROUTE_BFLOAT16
#include "agreement/across_samples.h"
#include "agreement/per_pair.h"
#include "agreement/shared.h"
#include "agreement/votes.h"
#endif

namespace capsroute::CAPSROUTE_ISA {

const Kernels kernels = {
    context::forward_workspace,
    context::forward,
    context::backward_workspace,
    context::backward,
#ifndef CAPSROUTE_BFLOAT16
    {agreement::votes::workspace, agreement::votes::run},
    {agreement::shared::workspace, agreement::shared::run},
    {agreement::per_pair::workspace, agreement::per_pair::run},
    {agreement::across_samples::workspace, agreement::across_samples::run},
#endif
};

}  // namespace capsroute::CAPSROUTE_ISA
