// Leaves logits pending that something holds but nothing has read, so that their loss can be fused.
// They keep their layer's input and weight instead. The caller holds the Lock.
#pragma once

#include <vector>

#include "trace/cut.h"

namespace wholeop::trace {

/// If the cut has such logits, its other nodes get copies of them, and this gives true. The cut
/// must then be made again, without the roots that `is_deferred` holds for. `read` are wanted now.
bool defer_logits(const Cut& cut, const std::vector<ValueRef>& read);

bool is_deferred(const ValueRef& value);

}  // namespace wholeop::trace
