// Records a linear layer with one autograd node. PyTorch would spell it in up to four ops with a
// node each, three of them views, and those take longer than the product does in a narrow model.
// The program has the same ops either way.
#include <ATen/ops/linear_native.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <string>

#include "device/autograd/make_node.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/autograd/saving.h"
#include "device/backend/tensor.h"
#include "device/record/products.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using torch::autograd::variable_list;

class LinearBackward final : public torch::autograd::Node {
 public:
  LinearBackward(const Tensor& input, const Tensor& weight, const Tensor& bias)
      : Node(torch::autograd::collect_next_edges(input, weight, bias)),
        shape_(input.sizes()),
        input_(weight.requires_grad() ? as_saved(input) : Tensor(), false),
        weight_(input.requires_grad() ? as_viewed(weight) : Tensor(), false) {}

  [[nodiscard]] std::string name() const override { return "LinearBackward0"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    input_.reset_data();
    weight_.reset_data();
  }

 private:
  /// Eager folds any input but a matrix into a view.
  static Tensor as_saved(const Tensor& x) { return x.dim() == 2 ? x : as_viewed(x); }

  variable_list apply(variable_list&& grads) override {
    const std::scoped_lock lock(mutex_);
    const Tensor input = input_.unpack();
    const Tensor weight = weight_.unpack();
    variable_list found(3);
    if (!grads[0].defined()) return found;
    // Assigning to `.data` may have changed them.
    const auto is_usual = [](const Tensor& each, at::IntArrayRef shape) {
      return !each.defined() || (is_plain(each) && each.sizes() == shape);
    };
    if (at::GradMode::is_enabled() || !is_plain(grads[0]) || !is_usual(input, shape_) ||
        !is_usual(weight, {grads[0].size(-1), shape_.back()})) {
      const Tensor rows = grads[0].reshape({-1, grads[0].size(-1)});
      if (task_should_compute_output(1))
        found[1] = rows.t().mm(with_history(input, next_edge(0)).reshape({-1, shape_.back()}));
      if (task_should_compute_output(0))
        found[0] = rows.mm(with_history(weight, next_edge(1))).view(shape_);
      if (task_should_compute_output(2)) found[2] = rows.sum(0);
      return found;
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    const auto folded = [](const Tensor& x) { return x.reshape({-1, x.size(-1)}); };
    const auto as_rows = [&](const Tensor& x) {
      return x.dim() == 2 || x.is_contiguous() ? x : folded(x);
    };
    const Tensor grad = as_rows(grads[0]);
    const Matrix rows = Matrix::rows_of(grad);
    if (task_should_compute_output(0))
      found[0] = product({}, rows, Matrix::rows_of(weight), shape_);
    if (task_should_compute_output(1))
      found[1] =
          product({}, rows.transposed(), Matrix::rows_of(as_rows(input)), {rows.sizes[1], 0});
    if (task_should_compute_output(2)) found[2] = folded(grad).sum(0);
    return found;
  }

  at::DimVector shape_;
  torch::autograd::SavedVariable input_;
  torch::autograd::SavedVariable weight_;
};

/// Anything else takes PyTorch's path, which also raises eager's errors.
bool is_one_product(const Tensor& input, const Tensor& weight, const Tensor& bias) {
  const auto is_fit = [&](const Tensor& each) {
    return is_plain(each) && each.layout() == at::kStrided && each.dtype() == input.dtype() &&
           each.numel() > 0;
  };
  if (!is_fit(input) || !is_fit(weight) || !input.is_floating_point() || weight.dim() != 2 ||
      input.dim() < 2 || input.size(-1) != weight.size(1) ||
      (input.dim() > 2 && !input.is_contiguous()))
    return false;
  if (bias.defined() && (!is_fit(bias) || bias.sizes() != weight.sizes().slice(0, 1))) return false;
  // Eager gives a transposed operand a transposed gradient.
  if (input.requires_grad() && !input.is_contiguous()) return false;
  if (weight.requires_grad() && !weight.is_contiguous()) return false;
  // Hooks must see the tensors that eager saves.
  return !at::GradMode::is_enabled() || !has_saved_tensor_hooks();
}

Tensor linear(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& given) {
  const Tensor bias = given.value_or(Tensor());
  if (!is_one_product(input, weight, bias)) return at::native::linear(input, weight, given);
  const Tensor output =
      product(bias, Matrix::rows_of(input), Matrix::rows_of(weight).transposed(), input.sizes());
  if (torch::autograd::compute_requires_grad(input, weight, bias))
    torch::autograd::set_history(output, make_node<LinearBackward>(input, weight, bias));
  return output;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { library.impl("linear", &linear); }

}  // namespace wholeop::device
