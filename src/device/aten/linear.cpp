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
#include "device/record/pacing.h"
#include "device/record/recorder.h"
#include "device/record/registrar.h"
#include "eager/recycled.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using torch::autograd::variable_list;

/// A view that autograd knows nothing of.
Tensor matrix_in(const Tensor& tensor, std::array<std::int64_t, 2> sizes,
                 std::array<std::int64_t, 2> strides) {
  Tensor view = eager::make_tensor(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()),
                                   tensor.key_set(), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(sizes), strides,
                                                    tensor.storage_offset());
  return view;
}

Tensor transposed(const Tensor& matrix) {
  return matrix_in(matrix, {matrix.size(1), matrix.size(0)}, {matrix.stride(1), matrix.stride(0)});
}

Tensor as_rows(const Tensor& x) {
  if (x.dim() == 2) return x;
  const std::int64_t width = x.size(-1);
  return x.is_contiguous() ? matrix_in(x, {x.numel() / width, width}, {width, 1})
                           : x.reshape({-1, width});
}

/// Gives a new matrix the dimensions of `shape`, but for the last.
Tensor unfolded(Tensor matrix, at::IntArrayRef shape) {
  if (shape.size() == 2) return matrix;
  ir::Shape sizes = shape.vec();
  sizes.back() = matrix.size(1);
  matrix.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return matrix;
}

Tensor product(Tensor left, Tensor right) {
  static PlanCache& plans = plans_of("mm");
  return call_directly(plans, {std::move(left), std::move(right)});
}

Tensor biased_product(const Tensor& bias, Tensor left, Tensor right) {
  static PlanCache& plans = plans_of("addmm");
  return call_directly(plans, {bias, std::move(left), std::move(right), 1, 1});
}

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
    const auto is_usual = [](const Tensor& each) { return !each.defined() || is_plain(each); };
    if (at::GradMode::is_enabled() || !is_plain(grads[0]) || !is_usual(input) ||
        !is_usual(weight)) {
      const Tensor rows = grads[0].reshape({-1, grads[0].size(-1)});
      if (task_should_compute_output(1))
        found[1] = rows.t().mm(with_history(input, next_edge(0)).reshape({-1, shape_.back()}));
      if (task_should_compute_output(0))
        found[0] = rows.mm(with_history(weight, next_edge(1))).view(shape_);
      if (task_should_compute_output(2)) found[2] = rows.sum(0);
      return found;
    }
    const at::AutoDispatchBelowADInplaceOrView below;
    const Tensor rows = as_rows(grads[0]);
    if (task_should_compute_output(0)) found[0] = unfolded(product(rows, weight), shape_);
    if (task_should_compute_output(1)) found[1] = product(transposed(rows), as_rows(input));
    if (task_should_compute_output(2)) found[2] = rows.sum(0);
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
  locked([&] {
    static const ops::Entry& entry = ops::entry("mm");
    const std::array operands{&input, &weight};
    before_op(entry, operands);
    for (const Tensor* each : operands)
      storage_of(each->storage()).is_weight |= each->requires_grad();
  });
  Tensor output;
  {
    const at::AutoDispatchBelowADInplaceOrView below;
    const Unwatched unwatched;
    output = unfolded(bias.defined() ? biased_product(bias, as_rows(input), transposed(weight))
                                     : product(as_rows(input), transposed(weight)),
                      input.sizes());
  }
  if (torch::autograd::compute_requires_grad(input, weight, bias))
    torch::autograd::set_history(output, make_node<LinearBackward>(input, weight, bias));
  return output;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { library.impl("linear", &linear); }

}  // namespace wholeop::device
