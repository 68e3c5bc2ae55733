// Joins very many tensors in groups. XLA takes milliseconds to compile each operand of one
// concatenation, and more as they grow in number. Groups that are alike share a program.
#pragma once

#include <ATen/core/Tensor.h>

#include "device/record/plan.h"

namespace wholeop::device {

/// For a planned call: the result if it is such a `cat`, and otherwise an undefined tensor.
at::Tensor cat_in_groups(const Plan& plan, Arguments arguments);

}  // namespace wholeop::device
