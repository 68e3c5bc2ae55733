// Records the products of a linear layer. They are most of the ops in a narrow model, so they go
// without the dispatcher, and without tensors for their views.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace wholeop::device {

/// A view of a plain tensor's storage, from that tensor's offset on.
struct Matrix {
  /// The tensor is a matrix, or contiguous.
  static Matrix rows_of(const at::Tensor& tensor);
  [[nodiscard]] Matrix transposed() const {
    return {tensor, {sizes[1], sizes[0]}, {strides[1], strides[0]}};
  }

  const at::Tensor& tensor;
  std::array<std::int64_t, 2> sizes;
  std::array<std::int64_t, 2> strides;
};

/// As `mm` below autograd, or `addmm` if the bias is defined. The result has the dimensions of
/// `shape`, but for the last.
at::Tensor product(const at::Tensor& bias, const Matrix& left, const Matrix& right,
                   at::IntArrayRef shape);

}  // namespace wholeop::device
