// Asks eager PyTorch whether it takes a call, and for the types and strides of the results.
//
// A small call runs on the CPU with made-up values. A large one takes its shapes from the meta
// kernel and its dtypes from a run on one element, unless either fails or the entry distrusts them.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "device/plan.h"

namespace wholeop::device {

/// The most elements that the arguments of a small call span.
std::int64_t trial_limit();

/// One for each of the schema's returns; masked ones are absent. Throws what eager throws.
std::vector<std::optional<Plan::Result>> eager_results(const Binding& binding, Arguments arguments);

}  // namespace wholeop::device
