// Runs a backward pass that calls no Python in a loop of its own. For each node, PyTorch's engine
// saves and restores all thread-local state, and goes through a queue and two maps. That takes
// longer than recording the node's ops.
#pragma once

#include "device/backend/addresses.h"

namespace wholeop::device {

/// If the pass is such a one, gives the stand-ins a single node that runs it in the engine's order.
/// They are the roots detached, and serve for one `backward()` with no `inputs`.
bool take_over_pass(const TensorAddresses& roots, const TensorAddresses& stand_ins);

}  // namespace wholeop::device
