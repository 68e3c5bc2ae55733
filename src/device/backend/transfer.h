// Copies between the host and the device.
#pragma once

#include <ATen/core/Tensor.h>

namespace wholeop::device {

/// A CPU tensor with the same values, which shares memory with nothing.
at::Tensor to_host(const at::Tensor& tensor);

/// As `tensor.copy_(source)`, for a source on the CPU.
void copy_from_host(const at::Tensor& tensor, const at::Tensor& source);

/// Converts and broadcasts as `copy_` does.
void copy_to_host(const at::Tensor& target, const at::Tensor& tensor);

}  // namespace wholeop::device
