// The autograd node of a raised idiom.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <memory>
#include <string>
#include <vector>

#include "device/raising/wholes.h"

namespace wholeop::device::raising {

/// Ops that are called while it lives go straight to the device.
class BelowAutograd {
  at::AutoDispatchBelowADInplaceOrView autograd_;
  c10::impl::ExcludeDispatchKeyGuard autocast_{c10::DispatchKey::AutocastPrivateUse1};
};

/// The small ops stay in the graph, behind its last edge. It sends the gradient to the operands,
/// through the backward composite, unless someone wants to see what lies between the small ops or
/// to differentiate again, or has changed a tensor that they saved. Then it sends the gradient down
/// that edge. Hooks and writes can come at any time, so it decides only in the backward pass.
class RaisedNode final : public torch::autograd::Node {
 public:
  /// What the composite's gradient rests on, beside its saved tensors.
  struct Premises {
    /// If not, those are placeholders.
    bool is_real = false;
    /// By the small ops.
    std::vector<Kept> kept;
  };

  RaisedNode(const Whole& whole, const Match& match, torch::autograd::Edge small_ops,
             const Recorded& recorded, Premises premises,
             std::vector<torch::autograd::SavedVariable> saved);

  /// What `saved` must be.
  static std::vector<torch::autograd::SavedVariable> save(const Saved& tensors,
                                                          const Premises& premises);

  [[nodiscard]] std::string name() const override { return "Raised[" + idiom_ + "]Backward"; }
  void release_variables() override;

  /// Lives for as long as the small ops' saved tensors may be needed.
  [[nodiscard]] const std::shared_ptr<const void>& token() const { return token_; }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override;
  /// Empty if the composite cannot give them.
  torch::autograd::variable_list through_composite(const at::Tensor& gradient);

  std::string idiom_;
  /// The user's, if anyone reads of lost fusions.
  std::string line_;
  /// One for each edge but the last.
  std::vector<std::pair<Tensor, ir::Shape>> operands_;
  /// The last edge keeps these alive.
  std::vector<Node*> inner_;
  ir::Type output_;
  Backward backward_;
  Premises premises_;
  std::vector<torch::autograd::SavedVariable> saved_;
  std::shared_ptr<const void> token_ = std::make_shared<bool>();
};

}  // namespace wholeop::device::raising
