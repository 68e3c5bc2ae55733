// The fused cells that nn.LSTMCell and nn.GRUCell call on this device. They have no CPU kernel to
// plan by.
#include <torch/library.h>

#include <optional>
#include <tuple>

#include "device/backend/tensor.h"
#include "device/record/own_call.h"

namespace wholeop::device {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

Tensor or_undefined(const MaybeTensor& tensor) { return tensor.value_or(Tensor()); }

void check_shape(const char* cell, const char* name, const Tensor& tensor, at::IntArrayRef shape) {
  TORCH_CHECK(!tensor.defined() || tensor.sizes() == shape, cell, ": expected ", name, " of shape ",
              shape, ", but got ", tensor.sizes());
}

/// The sizes of a matrix that is `count` blocks of the hidden size wide.
std::array<std::int64_t, 2> state_shape(const char* cell, const Tensor& blocks,
                                        std::int64_t count) {
  TORCH_CHECK(blocks.dim() == 2 && blocks.size(1) % count == 0, cell,
              ": expected a matrix whose width is a multiple of ", count, ", but got the shape ",
              blocks.sizes());
  TORCH_CHECK(blocks.is_floating_point() || blocks.is_complex(), cell,
              ": expected floating-point numbers, but got ", blocks.scalar_type());
  return {blocks.size(0), blocks.size(1) / count};
}

/// Gives the dtype of the new state.
at::ScalarType check_cell(const char* cell, std::int64_t gate_count, const Tensor& input_gates,
                          const Tensor& hidden_gates, const Tensor& state, const Tensor& input_bias,
                          const Tensor& hidden_bias) {
  check_shape(cell, "a state", state, state_shape(cell, input_gates, gate_count));
  check_shape(cell, "hidden gates", hidden_gates, input_gates.sizes());
  check_shape(cell, "an input bias", input_bias, {input_gates.size(1)});
  check_shape(cell, "a hidden bias", hidden_bias, {input_gates.size(1)});
  // Autograd asks for the biases' gradients only if there is an input bias.
  TORCH_CHECK(input_bias.defined() || !hidden_bias.defined() || !hidden_bias.requires_grad(), cell,
              ": a hidden bias that requires grad needs an input bias too; pass zeros");
  return c10::promoteTypes(input_gates.scalar_type(), state.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cx, const MaybeTensor& input_bias,
                                             const MaybeTensor& hidden_bias) {
  const at::ScalarType dtype = check_cell("lstm_cell", 4, input_gates, hidden_gates, cx,
                                          or_undefined(input_bias), or_undefined(hidden_bias));
  const Tensor hy = empty(cx.sizes(), dtype);
  const Tensor cy = empty(cx.sizes(), dtype);
  const Tensor workspace = empty(input_gates.sizes(), dtype);
  record_own({.entry = "lstm_cell",
              .operands = {{"input_gates", input_gates},
                           {"hidden_gates", hidden_gates},
                           {"cx", cx},
                           {"input_bias", or_undefined(input_bias)},
                           {"hidden_bias", or_undefined(hidden_bias)}},
              .results = {hy, cy, workspace}});
  return {hy, cy, workspace};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(const MaybeTensor& given_hy,
                                                      const MaybeTensor& given_cy, const Tensor& cx,
                                                      const Tensor& cy, const Tensor& workspace,
                                                      bool has_bias) {
  const Tensor grad_hy = or_undefined(given_hy);
  const Tensor grad_cy = or_undefined(given_cy);
  if (!grad_hy.defined() && !grad_cy.defined()) return {};
  const auto shape = state_shape("lstm_cell_backward", workspace, 4);
  for (const Tensor& tensor : {grad_hy, grad_cy, cx, cy}) {
    check_shape("lstm_cell_backward", "states and gradients", tensor, shape);
  }
  const at::ScalarType dtype = workspace.scalar_type();
  const Tensor grad_gates = empty(workspace.sizes(), dtype);
  const Tensor grad_cx = empty(shape, dtype);
  const Tensor grad_bias = has_bias ? empty({workspace.size(1)}, dtype) : Tensor();
  record_own({.entry = "lstm_cell_backward",
              .operands = {{"grad_hy", grad_hy},
                           {"grad_cy", grad_cy},
                           {"cx", cx},
                           {"cy", cy},
                           {"workspace", workspace}},
              .results = {grad_gates, grad_cx, grad_bias}});
  return {grad_gates, grad_cx, grad_bias};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hx, const MaybeTensor& input_bias,
                                    const MaybeTensor& hidden_bias) {
  const at::ScalarType dtype = check_cell("gru_cell", 3, input_gates, hidden_gates, hx,
                                          or_undefined(input_bias), or_undefined(hidden_bias));
  const Tensor hy = empty(hx.sizes(), dtype);
  const Tensor workspace = empty({hx.size(0), 5 * hx.size(1)}, dtype);
  record_own({.entry = "gru_cell",
              .operands = {{"input_gates", input_gates},
                           {"hidden_gates", hidden_gates},
                           {"hx", hx},
                           {"input_bias", or_undefined(input_bias)},
                           {"hidden_bias", or_undefined(hidden_bias)}},
              .results = {hy, workspace}});
  return {hy, workspace};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad_hy,
                                                                     const Tensor& workspace,
                                                                     bool has_bias) {
  const auto shape = state_shape("gru_cell_backward", workspace, 5);
  check_shape("gru_cell_backward", "a gradient", grad_hy, shape);
  const at::ScalarType dtype = workspace.scalar_type();
  const auto gates = [&] { return empty({shape[0], 3 * shape[1]}, dtype); };
  const auto bias = [&] { return has_bias ? empty({3 * shape[1]}, dtype) : Tensor(); };
  const std::vector<Tensor> grads{gates(), gates(), empty(shape, dtype), bias(), bias()};
  record_own({.entry = "gru_cell_backward",
              .operands = {{"grad_hy", grad_hy}, {"workspace", workspace}},
              .results = grads});
  return {grads[0], grads[1], grads[2], grads[3], grads[4]};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_thnn_fused_lstm_cell", &lstm_cell);
  library.impl("_thnn_fused_lstm_cell_backward_impl", &lstm_cell_backward);
  library.impl("_thnn_fused_gru_cell", &gru_cell);
  library.impl("_thnn_fused_gru_cell_backward", &gru_cell_backward);
}

}  // namespace wholeop::device
