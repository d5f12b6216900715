// Compiled once for each instruction set. CAPSROUTE_ISA names its namespace, so that the linker
// cannot lend one set's inline functions to another. For the same reason the headers below use no
// templates of the standard library that generate code.
#include "agreement/linear.h"
#include "context/backward.h"
#include "context/forward.h"
#ifndef CAPSROUTE_BFLOAT16
#include "agreement/across_outputs.h"
#include "agreement/across_samples.h"
#include "agreement/few_inputs.h"
#include "agreement/one_iteration.h"
#include "agreement/per_pair.h"
#include "agreement/samples_last.h"
#include "agreement/shared.h"
#include "agreement/staging.h"
#include "agreement/votes.h"
#endif

namespace capsroute::CAPSROUTE_ISA {

#ifndef CAPSROUTE_BFLOAT16
namespace agreement {
constexpr Needs kVotes{votes::workspace, votes::run, kPadding, false, false};
constexpr Needs kShared{shared::workspace, shared::run, kPadding, false, false, shared::shares_tiles};
constexpr Needs kPairs{per_pair::workspace, per_pair::run, 1, true, false};
constexpr Needs kAcross{across_samples::workspace, across_samples::run, 1, false, true};
constexpr Needs kOutputs{across_outputs::workspace, across_outputs::run, 1, false, false};
constexpr Needs kFew{few_inputs::workspace, few_inputs::run, 1, false, false};
}  // namespace agreement
#endif

const Kernels kernels = {
    context::forward_workspace,
    context::forward,
    context::backward_workspace,
    context::backward,
    context::statistics,
    agreement::linear::forward,
    agreement::linear::gradient,
#ifndef CAPSROUTE_BFLOAT16
    {agreement::workspace<agreement::kVotes>, agreement::run<agreement::kVotes>},
    {agreement::workspace<agreement::kShared>, agreement::run<agreement::kShared>},
    {agreement::workspace<agreement::kPairs>, agreement::run<agreement::kPairs>},
    {agreement::workspace<agreement::kAcross>, agreement::run<agreement::kAcross>},
    {agreement::workspace<agreement::kOutputs>, agreement::run<agreement::kOutputs>},
    {agreement::workspace<agreement::kFew>, agreement::run<agreement::kFew>},
    {agreement::one_iteration::workspace<agreement::one_iteration::Layer>,
     agreement::one_iteration::run<agreement::one_iteration::Layer>},
    {agreement::one_iteration::workspace<agreement::one_iteration::samples_last::Layer>,
     agreement::one_iteration::run<agreement::one_iteration::samples_last::Layer>},
#endif
};

}  // namespace capsroute::CAPSROUTE_ISA
