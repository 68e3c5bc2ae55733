// Tells the trace layer what is about to be recorded, so that it can cut. The caller holds the
// Lock.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/catalogue.h"

namespace wholeop::device {

/// `operands` are on the device.
void before_op(const ops::Entry& entry, c10::ArrayRef<const at::Tensor*> operands);

/// For a copy or a fill. `source` may be null.
void before_write(const at::Tensor& target, const at::Tensor* source = nullptr);

}  // namespace wholeop::device
