// Asks PyTorch what an op would give, without computing it.
#pragma once

#include <optional>
#include <vector>

#include "device/plan.h"

namespace wholeop::device {

/// Shapes and strides come from the meta kernel. Meta kernels accept dtypes that the CPU rejects,
/// and differ from it in some result dtypes, so the CPU kernel also runs, on one element of each
/// tensor. Throws whatever either throws.
std::vector<std::optional<Plan::Result>> eager_results(const Binding& binding, Arguments arguments);

}  // namespace wholeop::device
