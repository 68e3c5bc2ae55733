// The elementwise parts of LSTM and GRU cells.
#include "ops/catalogue.h"
#include "ops/formulas/cells.h"

namespace wholeop::ops {
namespace {

Value biased(Context& op, std::string_view gates, std::string_view bias) {
  return op.has(bias) ? op.tensor(gates) + op.tensor(bias) : op.tensor(gates);
}

Value input_gates(Context& op) { return biased(op, "input_gates", "input_bias"); }
Value hidden_gates(Context& op) { return biased(op, "hidden_gates", "hidden_bias"); }

/// The biases' gradients are summed.
Splits by_row(const Call& call) {
  std::map<std::string_view, std::string_view> operands;
  for (const Operand& operand : call.operands)
    operands[operand.name] = operand.type.rank() == 2 ? "b" : "";
  std::vector<std::string_view> results(call.results.back().index + 1);
  for (const Result& result : call.results)
    results[result.index] = result.type.rank() == 2 ? "b" : "";
  return split_by_letters(call, operands, results);
}

}  // namespace

WHOLEOP_COMPOSITE(lstm_cell, 1,
                  .signature = "(input_gates, hidden_gates, cx, input_bias?, hidden_bias?){} -> 3",
                  .splits = by_row) {
  const Value gates = input_gates(op) + hidden_gates(op);
  const auto [hy, cy, workspace] = cells::lstm(gates, op.tensor("cx"));
  return {hy, cy, workspace};
}

WHOLEOP_COMPOSITE(
    lstm_cell_backward, 1,
    .signature = "(grad_hy?, grad_cy?, cx, cy, workspace){} -> (grad_gates, grad_cx, grad_bias)",
    .result_names = {"grad_gates", "grad_cx", "grad_bias"}, .splits = by_row) {
  const Value grad_hy = op.has("grad_hy") ? op.tensor("grad_hy") : op.constant(0.0);
  const Value grad_cy = op.has("grad_cy") ? op.tensor("grad_cy") : Value();
  const cells::Gradients found = cells::lstm_backward(grad_hy, grad_cy, op.tensor("cx"),
                                                      op.tensor("cy"), op.tensor("workspace"));
  return {found.input_gates, found.state, sum(found.input_gates, {0})};
}

WHOLEOP_COMPOSITE(gru_cell, 1,
                  .signature = "(input_gates, hidden_gates, hx, input_bias?, hidden_bias?){} -> 2",
                  .splits = by_row) {
  const cells::Stepped next = cells::gru(input_gates(op), hidden_gates(op), op.tensor("hx"));
  return {next.hy, next.workspace};
}

WHOLEOP_COMPOSITE(gru_cell_backward, 1,
                  .signature =
                      "(grad_hy, workspace){} -> (grad_input_gates, grad_hidden_gates, grad_hx, "
                      "grad_input_bias, grad_hidden_bias)",
                  .result_names = {"grad_input_gates", "grad_hidden_gates", "grad_hx",
                                   "grad_input_bias", "grad_hidden_bias"},
                  .splits = by_row) {
  const auto [input, hidden, hx] =
      cells::gru_backward(op.tensor("grad_hy"), op.tensor("workspace"));
  return {input, hidden, hx, sum(input, {0}), sum(hidden, {0})};
}

}  // namespace wholeop::ops
