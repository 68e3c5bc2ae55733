// Whether anyone looks at the gradients inside a part of autograd's graph.
#pragma once

#include <cstdint>

#include "device/backend/addresses.h"

namespace torch::autograd {
struct Node;
}  // namespace torch::autograd

namespace wholeop::device {

/// Whether any runs before or after it.
bool has_hooks(torch::autograd::Node& node);
/// Whether it is that of a Python function.
bool is_in_python(const torch::autograd::Node& node);

/// Whether it has a hook, or the backward pass that runs now has asked for its gradient.
bool is_observed(torch::autograd::Node& node);

/// For any node behind this tensor's, back to the one with this sequence number.
bool is_any_observed(TensorAddress tensor, std::uint64_t first);

}  // namespace wholeop::device
