// The key by which plans are found.
#pragma once

#include <string>

#include "device/record/plan.h"
#include "device/record/ranks.h"

namespace wholeop::device {

/// Everything that a plan depends on. Throws if the tensors are on different devices.
/// With `ranks`, it has those in place of the sizes, and of the strides only their order.
std::string signature_of(const Binding& binding, Arguments arguments, const Ranks* ranks = nullptr);

}  // namespace wholeop::device
