#include "device/autograd/saving.h"

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <string>
#include <utility>

#include "device/autograd/make_node.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "device/raising/step.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using raising::Snapshot;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// Stands before an op's node. It has that node's edges, and a last one to the node itself, which
/// gets the gradient unless the saved tensor has changed.
class AmendingNode final : public Node {
 public:
  AmendingNode(torch::autograd::Edge op, const Tensor& saved, at::TensorList others,
               Amendment amendment)
      : Node(torch::autograd::edge_list(op.function->next_edges())),
        amendment_(std::move(amendment)) {
    add_next_edge(std::move(op));
    saved_.reserve(others.size() + 2);
    saved_.emplace_back(unshared(saved), false);
    saved_.emplace_back(saved, false);
    for (const Tensor& other : others) saved_.emplace_back(other, false);
  }

  [[nodiscard]] std::string name() const override { return op().name(); }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  [[nodiscard]] Node& op() const { return *next_edges().back().function; }

  variable_list apply(variable_list&& gradients) override {
    const std::scoped_lock lock(mutex_);
    const Tensor gradient = gradients.at(0);
    Changed saved{.earlier = saved_[0].unpack(), .now = saved_[1].unpack()};
    if (!gradient.defined() ||
        locked([&] { return Snapshot(saved.earlier).equals(Snapshot(saved.now)); })) {
      variable_list passed(num_outputs());
      passed.back() = gradient;
      return passed;
    }
    for (size_t i = 2; i < saved_.size(); ++i) saved.others.push_back(saved_[i].unpack());
    gradients.resize(op().num_inputs());
    variable_list found = op()(std::move(gradients));
    amendment_(gradient, saved, found);
    found.emplace_back();
    return found;
  }

  /// In the order of Changed.
  std::vector<torch::autograd::SavedVariable> saved_;
  Amendment amendment_;
};

}  // namespace

Tensor unshared(const Tensor& tensor) {
  if (!tensor.defined() || !is_plain(tensor) || tensor.is_conj()) return tensor;
  Tensor copy = locked([&] {
    const Snapshot snapshot(tensor);
    return snapshot.restored(snapshot.id != 0);
  });
  if (tensor.requires_grad())
    torch::autograd::impl::set_gradient_edge(copy, torch::autograd::impl::gradient_edge(tensor));
  return copy;
}

Tensor with_history(const Tensor& saved, const torch::autograd::Edge& operand) {
  if (!saved.defined() || saved.requires_grad() || !operand.is_valid()) return saved;
  return torch::autograd::make_variable(saved.tensor_data(), operand);
}

void amend_if_changed(const Tensor& output, const Tensor& saved, at::TensorList others,
                      Amendment amendment) {
  if (!output.grad_fn() || !is_plain(saved)) return;
  const Hooks hooks = saved_tensor_hooks();
  // A composite's hooks clone a tensor, and two clones of a view would not be known as equal.
  if (hooks != Hooks::None &&
      (hooks != Hooks::OfComposite || !locked([&] { return Snapshot(saved).is_whole(); })))
    return;
  torch::autograd::set_history(
      output, make_node<AmendingNode>(torch::autograd::impl::gradient_edge(output), saved, others,
                                      std::move(amendment)));
}

}  // namespace wholeop::device
