// The key by which plans are found.
#pragma once

#include "device/record/plan.h"
#include "device/record/ranks.h"
#include "ir/byte_key.h"

namespace wholeop::device {

/// Everything that a plan depends on. Throws if the tensors are on different devices.
/// With `ranks`, it has those in place of the sizes, and of the strides only their order.
void add_signature(ir::ByteKey& key, const Binding& binding, Arguments arguments,
                   const Ranks* ranks = nullptr);

}  // namespace wholeop::device
