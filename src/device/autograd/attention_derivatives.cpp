// Whole attention in forward mode and double backward, for which PyTorch's op has no formulas. A
// backward pass that keeps its graph still records the composite. Where eager has small ops, the
// gradient follows the tensors that those save.
#include <ATen/OpMathType.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <cmath>
#include <string_view>

#include "device/autograd/make_node.h"
#include "device/autograd/saving.h"
#include "device/autograd/spelled_attention.h"
#include "device/autograd/transforms.h"
#include "device/backend/tensor.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using torch::autograd::variable_list;
using torch::jit::Stack;

constexpr const char* kForward = "_scaled_dot_product_fused_attention_overrideable";
constexpr const char* kBackward = "_scaled_dot_product_fused_attention_overrideable_backward";
constexpr size_t kSeed = 6;

/// The arguments of either op, taken off the stack.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& stack)
      : op_(op), arguments_(torch::jit::pop(stack, op.schema().arguments().size())) {}

  [[nodiscard]] const c10::IValue& get(std::string_view name) const {
    return arguments_.at(place_of(name));
  }

  [[nodiscard]] Tensor tensor(std::string_view name) const {
    return place_of(name) >= 0 && holds_tensor(get(name)) ? get(name).toTensor() : Tensor();
  }

  [[nodiscard]] AttentionTensors operands() const {
    return {tensor("query"), tensor("key"), tensor("value"), tensor("attn_bias")};
  }

  [[nodiscard]] AttentionSettings settings() const {
    const auto width = static_cast<double>(tensor("query").size(3));
    return {get("dropout_p").toDouble(), get("is_causal").toBool(),
            get("scale").toOptional<double>().value_or(1 / std::sqrt(width)), tensor("philox_seed"),
            tensor("philox_offset")};
  }

  [[nodiscard]] bool wants_gradient(size_t operand) const {
    return get("grad_input_mask").toBoolList().get(operand);
  }

  void unshare(std::string_view name) {
    if (tensor(name).defined()) arguments_.at(place_of(name)) = unshared(tensor(name));
  }

  [[nodiscard]] Stack run_with_autograd() const {
    Stack stack = arguments_;
    call_pytorchs_autograd(op_, &stack);
    return stack;
  }

  [[nodiscard]] Stack run_below_autograd(c10::DispatchKeySet keys) const {
    const at::AutoDispatchBelowADInplaceOrView below;
    Stack stack = arguments_;
    op_.redispatchBoxed(keys & c10::after_autograd_keyset, &stack);
    return stack;
  }

 private:
  [[nodiscard]] int place_of(std::string_view name) const {
    return op_.schema().argumentIndexWithName(name).value_or(-1);
  }

  c10::OperatorHandle op_;
  Stack arguments_;
};

void give(const Stack& results, Stack* stack) {
  stack->insert(stack->end(), results.begin(), results.end());
}

Stack spelled_backward(const Call& call) {
  const AttentionTensors gradients =
      SpelledAttention(call.operands(), call.settings()).gradients(call.tensor("grad_out"));
  Stack results;
  for (size_t i = 0; i < gradients.size(); ++i)
    results.emplace_back(call.wants_gradient(i) ? gradients.at(i) : Tensor());
  return results;
}

/// The node of the backward op. Its edges lead to `grad_out`, and then to the operands.
class SecondBackward final : public torch::autograd::Node {
 public:
  SecondBackward(const variable_list& inputs, AttentionSettings settings)
      : settings_(std::move(settings)) {
    set_next_edges(torch::autograd::collect_next_edges(inputs));
    saved_.reserve(inputs.size());
    for (const Tensor& input : inputs) saved_.emplace_back(input, false);
  }

  [[nodiscard]] std::string name() const override {
    return "ScaledDotProductAttentionBackwardBackward";
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    for (auto& variable : saved_) variable.reset_data();
  }

 private:
  variable_list apply(variable_list&& cotangents) override {
    const std::scoped_lock lock(mutex_);
    const auto saved = [&](size_t i) { return saved_.at(i).unpack(); };
    const auto [grad_output, operands] =
        SpelledAttention({saved(1), saved(2), saved(3), saved(4)}, settings_)
            .second_gradients(saved(0),
                              {cotangents[0], cotangents[1], cotangents[2], cotangents[3]});
    return {grad_output, operands[0], operands[1], operands[2], operands[3]};
  }

  AttentionSettings settings_;
  std::vector<torch::autograd::SavedVariable> saved_;
};

bool saves_as_small_ops(const Call& call) {
  const AttentionTensors operands = call.operands();
  const auto& [query, key, value, mask] = operands;
  return torch::autograd::compute_requires_grad(query, key, value, mask) && is_plain(query) &&
         query.dim() == 4 && key.dim() == 4 && value.dim() == 4 &&
         is_small_ops_in_eager(operands, call.get("dropout_p").toDouble());
}

/// Whether the small ops' last product takes the value itself, and no widened, repeated or
/// reshaped copy.
bool is_value_saved(const Tensor& query, const Tensor& value) {
  return at::toOpMathType(value.scalar_type()) == value.scalar_type() &&
         value.size(1) == query.size(1) &&
         (value.size(0) == 1 || value.size(1) == 1 ||
          value.stride(0) == value.size(1) * value.stride(1));
}

/// The composite's gradient holds only if the saved output comes from the saved value.
/// The other tensors are the query, the key, the mask, the seed and the offset.
Amendment from_present_value(AttentionSettings given) {
  return [given = std::move(given)](const Tensor& gradient, const Changed& value,
                                    std::vector<Tensor>& found) {
    const std::vector<Tensor>& others = value.others;
    AttentionSettings settings = given;
    settings.seed = others.at(3);
    settings.offset = others.at(4);
    const AttentionTensors spelled =
        SpelledAttention({others[0], others[1], value.now, others[2]}, settings)
            .gradients(gradient);
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i].defined()) found[i] = spelled.at(i);
    }
  };
}

/// The small ops save what they compute from the query, the key and the mask, and not their output.
Stack run_saving_as_small_ops(Call call) {
  const bool saves_value = is_value_saved(call.tensor("query"), call.tensor("value"));
  for (const char* name : {"query", "key", "attn_bias"}) call.unshare(name);
  if (!saves_value) call.unshare("value");
  Stack results = call.run_with_autograd();
  results[0] = unshared(results[0].toTensor());
  if (saves_value) {
    const auto [query, key, value, mask] = call.operands();
    amend_if_changed(results[0].toTensor(), value,
                     {query, key, mask, results[kSeed].toTensor(), results[kSeed + 1].toTensor()},
                     from_present_value(call.settings()));
  }
  return results;
}

void forward_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const bool is_dual = has_tangent(arguments_of(op, *stack));
  const Call call(op, *stack);
  if (!is_dual) {
    give(saves_as_small_ops(call) ? run_saving_as_small_ops(call) : call.run_with_autograd(),
         stack);
    return;
  }
  // A reverse-mode transform further in saves the other results.
  Stack results = call.run_below_autograd(keys);
  AttentionSettings settings = call.settings();
  settings.seed = results[kSeed].toTensor();
  settings.offset = results[kSeed + 1].toTensor();
  results[0] = SpelledAttention(call.operands(), settings).output();
  give(results, stack);
}

void backward_with_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const bool is_dual = has_tangent(arguments_of(op, *stack));
  const Call call(op, *stack);
  const Tensor grad = call.tensor("grad_out");
  if (is_dual && grad.defined()) {
    give(spelled_backward(call), stack);
    return;
  }
  const Stack results = call.run_below_autograd(keys);
  const auto [query, key, value, mask] = call.operands();
  if (grad.defined() && torch::autograd::compute_requires_grad(grad, query, key, value, mask)) {
    const auto node =
        make_node<SecondBackward>(variable_list{grad, query, key, value, mask}, call.settings());
    for (const c10::IValue& result : results) torch::autograd::set_history(result.toTensor(), node);
  }
  give(results, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl(kForward, torch::CppFunction::makeFromBoxedFunction<&forward_with_autograd>());
  library.impl(kBackward, torch::CppFunction::makeFromBoxedFunction<&backward_with_autograd>());
}

}  // namespace wholeop::device
