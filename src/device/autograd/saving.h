// Where the CPU has small ops for one that is whole here, autograd saves other tensors. That shows
// when one of them changes between the two passes. These make the whole op's gradient eager's then.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace torch::autograd {
struct Edge;
}  // namespace torch::autograd

namespace wholeop::device {

/// The same values, strides and gradient history in a storage of its own, which no later write to
/// `tensor` reaches. It records no op. A tensor that is undefined or not plain is returned as it
/// is.
at::Tensor unshared(const at::Tensor& tensor);

/// What eager saves where it saves a view: writes to `tensor` reach it, but assigning to `.data`
/// does not. It has no gradient history.
inline at::Tensor as_viewed(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.tensor_data() : tensor;
}

/// Gives such a tensor the history of a node's operand, for a gradient of the gradient.
at::Tensor with_history(const at::Tensor& saved, const torch::autograd::Edge& operand);

/// A saved tensor that has been written through `.data` since the forward pass.
struct Changed {
  at::Tensor earlier;
  at::Tensor now;
  /// The other tensors that the amendment asked for.
  std::vector<at::Tensor> others;
};

/// Takes the output's gradient, and corrects those that the op's node gave for its operands.
using Amendment =
    std::function<void(const at::Tensor& gradient, const Changed&, std::vector<at::Tensor>& found)>;

/// `output` is the one differentiable result of an op that has just saved `saved`. Does nothing
/// under hooks for saved tensors other than a composite's, since they decide for themselves what
/// the backward pass gets.
void amend_if_changed(const at::Tensor& output, const at::Tensor& saved, at::TensorList others,
                      Amendment amendment);

}  // namespace wholeop::device
