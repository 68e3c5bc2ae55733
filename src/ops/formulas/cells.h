// One step of an LSTM or a GRU, and its gradient. Gates lie side by side in blocks as wide as the
// hidden state.
#pragma once

#include <array>
#include <cstddef>

#include "ir/stablehlo.h"

namespace wholeop::ops::cells {

using ir::Value;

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

// From the functions' results.
inline Value sigmoid_slope(Value y) { return (1 - y) * y; }
inline Value tanh_slope(Value y) { return 1 - y * y; }

struct Stepped {
  Value hy;
  /// Only an LSTM has it.
  Value cy;
  /// What the gradient needs.
  Value workspace;
};

struct Gradients {
  Value input_gates;
  Value hidden_gates;
  /// Of an LSTM's cx. Of a GRU's hx, without what comes through the hidden gates.
  Value state;
};

/// The workspace has the input, forget, cell and output gates.
inline Stepped lstm(Value sums, Value cx) {
  const auto gates = blocks<4>(sums);
  const Value in = logistic(gates[0]);
  const Value forget = logistic(gates[1]);
  const Value cell = tanh(gates[2]);
  const Value out = logistic(gates[3]);
  const Value cy = forget * cx + in * cell;
  return {out * tanh(cy), cy, ir::concatenate({in, forget, cell, out}, 1)};
}

/// `later` is the gradient of cy, if it has one.
inline Gradients lstm_backward(Value grad_hy, Value later, Value cx, Value cy, Value workspace) {
  const auto [in, forget, cell, out] = blocks<4>(workspace);
  const Value squashed = tanh(cy);
  Value grad_cy = grad_hy * out * tanh_slope(squashed);
  if (later.builder != nullptr) grad_cy = grad_cy + later;
  const Value gates =
      ir::concatenate({grad_cy * cell * sigmoid_slope(in), grad_cy * cx * sigmoid_slope(forget),
                       grad_cy * in * tanh_slope(cell), grad_hy * squashed * sigmoid_slope(out)},
                      1);
  return {gates, gates, grad_cy * forget};
}

/// The workspace has the reset, update and new gates, hx, and the last of the hidden gates.
inline Stepped gru(Value input_gates, Value hidden_gates, Value hx) {
  const auto input = blocks<3>(input_gates);
  const auto hidden = blocks<3>(hidden_gates);
  const Value reset = logistic(input[0] + hidden[0]);
  const Value update = logistic(input[1] + hidden[1]);
  const Value fresh = tanh(input[2] + reset * hidden[2]);
  return {.hy = (hx - fresh) * update + fresh,
          .workspace = ir::concatenate({reset, update, fresh, hx, hidden[2]}, 1)};
}

inline Gradients gru_backward(Value grad, Value workspace) {
  const auto [reset, update, fresh, hx, hidden] = blocks<5>(workspace);
  const Value grad_fresh = grad * (1 - update) * tanh_slope(fresh);
  const Value grad_reset = grad_fresh * hidden * sigmoid_slope(reset);
  const Value grad_update = grad * (hx - fresh) * sigmoid_slope(update);
  return {ir::concatenate({grad_reset, grad_update, grad_fresh}, 1),
          ir::concatenate({grad_reset, grad_update, grad_fresh * reset}, 1), grad * update};
}

}  // namespace wholeop::ops::cells
