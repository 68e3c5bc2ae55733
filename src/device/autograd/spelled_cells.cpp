// The fused cells from small ops, as the CPU always has them. They serve forward mode, vmap, hooks
// for saved tensors and the gradients of complex numbers. Each workspace is laid out as the
// composite's.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>
#include <torch/library.h>

#include <string>
#include <utility>
#include <vector>

#include "device/autograd/saved_tensor_hooks.h"
#include "device/autograd/saving.h"
#include "device/autograd/transforms.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using Arguments = c10::ArrayRef<c10::IValue>;
using Tensors = std::vector<Tensor>;

constexpr const char* kLstm = "_thnn_fused_lstm_cell";
constexpr const char* kLstmBackward = "_thnn_fused_lstm_cell_backward_impl";
constexpr const char* kGru = "_thnn_fused_gru_cell";
constexpr const char* kGruBackward = "_thnn_fused_gru_cell_backward";

Tensor biased(const c10::IValue& gates, const c10::IValue& bias) {
  return holds_tensor(bias) ? gates.toTensor() + bias.toTensor() : gates.toTensor();
}

Tensor bias_gradient(const Tensor& grad_gates, const c10::IValue& has_bias) {
  return has_bias.toBool() ? grad_gates.sum(0) : Tensor();
}

/// Takes the input's gates, the hidden gates, the state and the two biases, as gru_cell does.
Tensors lstm_cell(Arguments given) {
  const Tensors gates = (biased(given[0], given[3]) + biased(given[1], given[4])).chunk(4, 1);
  const Tensor in = gates.at(0).sigmoid();
  const Tensor forget = gates.at(1).sigmoid();
  const Tensor cell = gates.at(2).tanh();
  const Tensor out = gates.at(3).sigmoid();
  const Tensor cy = forget * given[2].toTensor() + in * cell;
  return {out * cy.tanh(), cy, at::cat({in, forget, cell, out}, 1)};
}

/// Takes the gradients of hy and cy, then cx, cy, the workspace and whether there are biases.
Tensors lstm_cell_backward(Arguments given) {
  if (!holds_tensor(given[0]) && !holds_tensor(given[1])) return Tensors(3);
  const Tensor squashed = given[3].toTensor().tanh();
  const auto or_zeros = [&](const c10::IValue& grad) {
    return holds_tensor(grad) ? grad.toTensor() : at::zeros_like(squashed);
  };
  const Tensors saved = given[4].toTensor().chunk(4, 1);
  const Tensor& in = saved.at(0);
  const Tensor& forget = saved.at(1);
  const Tensor& cell = saved.at(2);
  const Tensor& out = saved.at(3);
  const Tensor grad_hy = or_zeros(given[0]);
  const Tensor grad_cy = at::tanh_backward(grad_hy * out, squashed) + or_zeros(given[1]);
  const Tensor grad_gates = at::cat(
      {at::sigmoid_backward(grad_cy * cell, in),
       at::sigmoid_backward(grad_cy * given[2].toTensor(), forget),
       at::tanh_backward(grad_cy * in, cell), at::sigmoid_backward(grad_hy * squashed, out)},
      1);
  return {grad_gates, grad_cy * forget, bias_gradient(grad_gates, given[5])};
}

Tensors gru_cell(Arguments given) {
  const Tensors input = biased(given[0], given[3]).chunk(3, 1);
  const Tensors hidden = biased(given[1], given[4]).chunk(3, 1);
  const Tensor& hx = given[2].toTensor();
  const Tensor reset = (input.at(0) + hidden.at(0)).sigmoid();
  const Tensor update = (input.at(1) + hidden.at(1)).sigmoid();
  const Tensor fresh = (input.at(2) + reset * hidden.at(2)).tanh();
  return {(hx - fresh) * update + fresh, at::cat({reset, update, fresh, hx, hidden.at(2)}, 1)};
}

/// Takes the gradient of hy, the workspace and whether there are biases.
Tensors gru_cell_backward(Arguments given) {
  const Tensor& grad = given[0].toTensor();
  const Tensors saved = given[1].toTensor().chunk(5, 1);
  const Tensor& reset = saved.at(0);
  const Tensor& update = saved.at(1);
  const Tensor& fresh = saved.at(2);
  const Tensor& hx = saved.at(3);
  const Tensor& hidden = saved.at(4);
  const Tensor grad_fresh = at::tanh_backward(grad * (1 - update), fresh);
  const Tensor grad_reset = at::sigmoid_backward(grad_fresh * hidden, reset);
  const Tensor grad_update = at::sigmoid_backward(grad * (hx - fresh), update);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_fresh * reset}, 1);
  return {grad_input, grad_hidden, grad * update, bias_gradient(grad_input, given[2]),
          bias_gradient(grad_hidden, given[2])};
}

/// The CPU's small ops save neither the biases nor a result, and of the states only an LSTM's.
template <Spelling kCell>
void cell_with_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  constexpr bool kIsLstm = kCell == &lstm_cell;
  const bool is_saved = at::GradMode::is_enabled();
  if (is_saved && hooks_may_change_tensors()) {
    spell<kCell>(op, stack);
    return;
  }
  const auto unshare = [&](c10::IValue& value) {
    if (is_saved && holds_tensor(value)) value = unshared(value.toTensor());
  };
  std::for_each(stack->end() - (kIsLstm ? 2 : 3), stack->end(), unshare);
  spell_if_needed<kCell>(op, stack);
  if (kIsLstm) unshare(torch::jit::peek(*stack, 1, 3));
}

/// A rule serves every device, so one that PyTorch has is left in place.
void add_batching_rule(torch::Library& library, const std::string& name, torch::CppFunction rule) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), "");
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::FuncTorchBatched))
    library.impl(name.c_str(), std::move(rule));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  using torch::CppFunction;
  library.impl(kLstm, CppFunction::makeFromBoxedFunction<&cell_with_autograd<lstm_cell>>());
  library.impl(kGru, CppFunction::makeFromBoxedFunction<&cell_with_autograd<gru_cell>>());
  library.impl(kLstmBackward,
               CppFunction::makeFromBoxedFunction<&spell_if_needed<lstm_cell_backward>>());
  library.impl(kGruBackward,
               CppFunction::makeFromBoxedFunction<&spell_if_needed<gru_cell_backward>>());
}

TORCH_LIBRARY_IMPL(aten, FuncTorchBatched, library) {
  using torch::CppFunction;
  add_batching_rule(library, kLstm, CppFunction::makeFromBoxedFunction<&spell<lstm_cell>>());
  add_batching_rule(library, kGru, CppFunction::makeFromBoxedFunction<&spell<gru_cell>>());
  add_batching_rule(library, kLstmBackward,
                    CppFunction::makeFromBoxedFunction<&spell<lstm_cell_backward>>());
  add_batching_rule(library, kGruBackward,
                    CppFunction::makeFromBoxedFunction<&spell<gru_cell_backward>>());
}

}  // namespace wholeop::device
