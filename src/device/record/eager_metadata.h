// Asks eager PyTorch whether it takes a call, and for the types and strides of the results.
//
// A small call runs on the CPU with made-up values. A large one never runs: it takes its shapes
// from the meta kernel or the entry's rule, and the rest from a Miniature.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "device/record/plan.h"

namespace wholeop::device {

/// What a trial call must not pass through again.
inline constexpr c10::DispatchKeySet kAboveBackend =
    c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView;

/// The most elements that the arguments of a small call span.
std::int64_t trial_limit();

/// One for each of the schema's returns; masked ones are absent. Throws what eager throws.
/// If `sizes_vary`, far fewer calls count as small, since a trial would come with each step.
std::vector<std::optional<Plan::Result>> eager_results(const Binding& binding, Arguments arguments,
                                                       bool sizes_vary);

/// For a call whose target is also another of its arguments. Some ops take that and some do not, so
/// this runs the call on zeros that share memory in the same way, and throws if eager refuses that.
void require_eager_takes_overlap(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace wholeop::device
