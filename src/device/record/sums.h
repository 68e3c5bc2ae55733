// Records the sum of two gradients. A backward pass has one for each further reader of a value, so
// they go without the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

namespace wholeop::device {

/// As autograd adds `b` to `a`. A profiler does not see it.
at::Tensor sum_of_gradients(const at::Tensor& a, const at::Tensor& b);

}  // namespace wholeop::device
