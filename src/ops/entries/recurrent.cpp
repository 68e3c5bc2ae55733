// The elementwise parts of LSTM and GRU cells. Each workspace holds what its backward needs, side
// by side in blocks as wide as the hidden state.
#include <array>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

template <std::size_t kCount>
std::array<Value, kCount> blocks(Value x) {
  const std::int64_t width = x.size(1) / static_cast<std::int64_t>(kCount);
  std::array<Value, kCount> parts;
  std::int64_t start = 0;
  for (Value& part : parts) {
    part = narrow(x, 1, start, width);
    start += width;
  }
  return parts;
}

Value biased(Context& op, std::string_view gates, std::string_view bias) {
  return op.has(bias) ? op.tensor(gates) + op.tensor(bias) : op.tensor(gates);
}

Value input_gates(Context& op) { return biased(op, "input_gates", "input_bias"); }
Value hidden_gates(Context& op) { return biased(op, "hidden_gates", "hidden_bias"); }

// From the functions' results.
Value sigmoid_slope(Value y) { return (1 - y) * y; }
Value tanh_slope(Value y) { return 1 - y * y; }

}  // namespace

WHOLEOP_COMPOSITE(
    lstm_cell, 1,
    .signature = "(input_gates, hidden_gates, cx, input_bias?, hidden_bias?){} -> 3") {
  const auto gates = blocks<4>(input_gates(op) + hidden_gates(op));
  const Value in = logistic(gates[0]);
  const Value forget = logistic(gates[1]);
  const Value cell = tanh(gates[2]);
  const Value out = logistic(gates[3]);
  const Value cy = forget * op.tensor("cx") + in * cell;
  return {out * tanh(cy), cy, ir::concatenate({in, forget, cell, out}, 1)};
}

WHOLEOP_COMPOSITE(
    lstm_cell_backward, 1,
    .signature = "(grad_hy?, grad_cy?, cx, cy, workspace){} -> (grad_gates, grad_cx, grad_bias)",
    .result_names = {"grad_gates", "grad_cx", "grad_bias"}) {
  const auto [in, forget, cell, out] = blocks<4>(op.tensor("workspace"));
  const Value squashed = tanh(op.tensor("cy"));
  const Value grad_hy = op.has("grad_hy") ? op.tensor("grad_hy") : op.constant(0.0);
  Value grad_cy = grad_hy * out * tanh_slope(squashed);
  if (op.has("grad_cy")) grad_cy = grad_cy + op.tensor("grad_cy");
  const Value grad_gates = ir::concatenate(
      {grad_cy * cell * sigmoid_slope(in), grad_cy * op.tensor("cx") * sigmoid_slope(forget),
       grad_cy * in * tanh_slope(cell), grad_hy * squashed * sigmoid_slope(out)},
      1);
  return {grad_gates, grad_cy * forget, sum(grad_gates, {0})};
}

WHOLEOP_COMPOSITE(
    gru_cell, 1, .signature = "(input_gates, hidden_gates, hx, input_bias?, hidden_bias?){} -> 2") {
  const auto input = blocks<3>(input_gates(op));
  const auto hidden = blocks<3>(hidden_gates(op));
  const Value hx = op.tensor("hx");
  const Value reset = logistic(input[0] + hidden[0]);
  const Value update = logistic(input[1] + hidden[1]);
  const Value fresh = tanh(input[2] + reset * hidden[2]);
  return {(hx - fresh) * update + fresh, ir::concatenate({reset, update, fresh, hx, hidden[2]}, 1)};
}

WHOLEOP_COMPOSITE(gru_cell_backward, 1,
                  .signature =
                      "(grad_hy, workspace){} -> (grad_input_gates, grad_hidden_gates, grad_hx, "
                      "grad_input_bias, grad_hidden_bias)",
                  .result_names = {"grad_input_gates", "grad_hidden_gates", "grad_hx",
                                   "grad_input_bias", "grad_hidden_bias"}) {
  const auto [reset, update, fresh, hx, hidden] = blocks<5>(op.tensor("workspace"));
  const Value grad = op.tensor("grad_hy");
  const Value grad_fresh = grad * (1 - update) * tanh_slope(fresh);
  const Value grad_reset = grad_fresh * hidden * sigmoid_slope(reset);
  const Value grad_update = grad * (hx - fresh) * sigmoid_slope(update);
  const Value grad_input = ir::concatenate({grad_reset, grad_update, grad_fresh}, 1);
  const Value grad_hidden = ir::concatenate({grad_reset, grad_update, grad_fresh * reset}, 1);
  return {grad_input, grad_hidden, grad * update, sum(grad_input, {0}), sum(grad_hidden, {0})};
}

}  // namespace wholeop::ops
