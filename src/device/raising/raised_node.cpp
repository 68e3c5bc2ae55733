#include "device/raising/raised_node.h"

#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <utility>

#include "device/autograd/observers.h"
#include "device/autograd/parcel.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/tensor.h"
#include "runtime/findings.h"

namespace wholeop::device::raising {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

namespace {

at::Tensor shaped(const at::Tensor& tensor, at::IntArrayRef shape) {
  return tensor.sizes() == shape ? tensor : tensor.reshape(shape);
}

}  // namespace

RaisedNode::RaisedNode(const Whole& whole, const Match& match, torch::autograd::Edge small_ops,
                       const Recorded& recorded, Premises premises,
                       std::vector<SavedVariable> saved)
    : idiom_(whole.idiom),
      line_(runtime::loss_reader() ? runtime::host().user_line() : ""),
      inner_(match.nodes),
      output_(type_of(recorded.output)),
      backward_(recorded.backward),
      premises_(std::move(premises)),
      saved_(std::move(saved)) {
  for (size_t i = 0; i < kTensorCount; ++i) {
    const auto name = static_cast<Tensor>(i);
    if (!match.has(name) || !match[name].edge.is_valid()) continue;
    add_next_edge(match[name].edge);
    operands_.emplace_back(name, match.shape(name));
  }
  add_next_edge(std::move(small_ops));
}

std::vector<SavedVariable> RaisedNode::save(const Saved& tensors, const Premises& premises) {
  std::vector<SavedVariable> saved;
  saved.reserve(tensors.size() + 1);
  for (const at::Tensor& tensor : tensors) {
    saved.emplace_back(premises.is_real || !tensor.defined() ? tensor : at::empty_like(tensor),
                       false);
  }
  // Checkpointing gives back what a second run saved, and that run may not have been raised.
  saved.emplace_back(has_saved_tensor_hooks() ? Parcel<Premises>::wrap(premises) : at::Tensor(),
                     false);
  return saved;
}

void RaisedNode::release_variables() {
  const std::scoped_lock lock(mutex_);
  for (SavedVariable& variable : saved_) variable.reset_data();
  token_.reset();
}

variable_list RaisedNode::through_composite(const at::Tensor& gradient) {
  Saved saved;
  for (const SavedVariable& variable : saved_) saved.push_back(variable.unpack());
  const Premises* const given_back = Parcel<Premises>::open(saved.back());
  const Premises& premises = given_back != nullptr ? *given_back : premises_;
  const auto is_intact = [](const Kept& kept) { return kept.is_intact(); };
  if (!premises.is_real || !locked([&] { return std::ranges::all_of(premises.kept, is_intact); }))
    return {};

  Wanted wanted{};
  for (size_t i = 0; i < operands_.size(); ++i)
    wanted.at(operands_[i].first) = task_should_compute_output(i);
  const BelowAutograd below;
  const Tensors found =
      backward_(shaped(gradient, output_.shape).to(scalar_type_of(output_.dtype)), saved, wanted);
  variable_list gradients;
  for (const auto& [name, shape] : operands_) {
    const at::Tensor& given = found.at(name);
    if (wanted.at(name) && !given.defined()) return {};
    const bool is_reshaped = wanted.at(name) && given.numel() == ir::element_count(shape);
    gradients.push_back(is_reshaped       ? shaped(given, shape)
                        : wanted.at(name) ? given
                                          : at::Tensor());
  }
  gradients.emplace_back();
  return gradients;
}

variable_list RaisedNode::apply(variable_list&& gradients) {
  const std::scoped_lock lock(mutex_);
  const at::Tensor& gradient = gradients[0];
  variable_list found;
  if (gradient.defined() && backward_ && is_plain(gradient) && !at::GradMode::is_enabled() &&
      std::ranges::none_of(inner_, [](Node* node) { return is_observed(*node); }))
    found = through_composite(gradient);
  if (found.empty() && gradient.defined() && runtime::loss_reader()) {
    runtime::loss_reader()(
        runtime::Loss::Fusion,
        "The gradient of " + idiom_ +
            " is in small ops, since a hook, a second derivative or a change in place needs those.",
        line_);
  }
  if (found.empty()) {
    found.resize(num_outputs());
    found.back() = gradient;
  }
  return found;
}

}  // namespace wholeop::device::raising
