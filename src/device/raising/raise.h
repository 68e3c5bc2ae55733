// Puts a composite in place of the small ops that spell it.
#pragma once

#include <ATen/core/Tensor.h>

namespace wholeop::device::raising {

/// `result` is that of the step that was remembered last. If that ends an idiom, this gives the
/// same tensor from a composite, and otherwise `result` itself, which is also what it gives for an
/// op in place. The caller does not hold the Lock.
at::Tensor raise(const at::Tensor& result, bool is_in_place);

}  // namespace wholeop::device::raising
