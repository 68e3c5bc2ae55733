// One layer of an LSTM, a GRU or a plain RNN in one direction, as a loop over time.
//
// `input` is [time, batch, features]. With `lengths`, a sequence's state stands still from its
// length on, and its output is zero there. The workspace is [time, batch, blocks * hidden], in the
// type that is computed in. Its blocks are those of a cell and then cx and hx for an LSTM, those of
// a cell for a GRU, and hy and hx for a plain RNN.
//
// An LSTM with `weight_hr` multiplies its cell's output by that, and so has a narrower hx.
#include <algorithm>
#include <array>
#include <iterator>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/cells.h"
#include "ops/versions.h"

namespace wholeop::ops {
namespace {

enum class Cell : std::uint8_t { Lstm, Gru, Tanh, Relu };

Cell plain_cell(Context& op) { return op.text("nonlinearity") == "relu" ? Cell::Relu : Cell::Tanh; }

std::int64_t saved_blocks(Cell cell) { return cell == Cell::Lstm ? 6 : cell == Cell::Gru ? 5 : 2; }
std::int64_t block_of_hx(Cell cell) { return cell == Cell::Gru ? 3 : saved_blocks(cell) - 1; }

cells::Stepped step(Cell cell, Value input_gates, Value hidden_gates, Value hx, Value cx) {
  if (cell == Cell::Gru) return cells::gru(input_gates, hidden_gates, hx);
  const Value sums = input_gates + hidden_gates;
  if (cell == Cell::Lstm) {
    const auto [hy, cy, gates] = cells::lstm(sums, cx);
    return {hy, cy, ir::concatenate({gates, cx, hx}, 1)};
  }
  const Value hy = cell == Cell::Tanh ? tanh(sums) : maximum(sums, 0);
  return {.hy = hy, .workspace = ir::concatenate({hy, hx}, 1)};
}

/// What an LSTM's workspace says of its cell.
struct Replayed {
  Value out;
  Value cx;
  Value cy;
};

Replayed replay(Value saved, std::int64_t width) {
  const auto [in, forget, fresh, out, cx] = cells::blocks<5>(narrow(saved, 1, 0, 5 * width));
  return {out, cx, forget * cx + in * fresh};
}

cells::Gradients step_backward(Cell cell, Value grad_hy, Value grad_cy, Value saved) {
  if (cell == Cell::Gru) return cells::gru_backward(grad_hy, saved);
  if (cell == Cell::Lstm) {
    const auto [out, cx, cy] = replay(saved, grad_cy.size(1));
    return cells::lstm_backward(grad_hy, grad_cy, cx, cy, narrow(saved, 1, 0, 4 * cx.size(1)));
  }
  const Value hy = cells::blocks<2>(saved)[0];
  const Value gates =
      cell == Cell::Tanh ? grad_hy * cells::tanh_slope(hy) : select(hy <= 0, 0, grad_hy);
  return {gates, gates};
}

Value as_rows(Value x) { return reshape(x, {x.size(0) * x.size(1), x.size(2)}); }

/// One turn of the loop.
class Moment {
 public:
  /// `lengths` has no builder if all sequences are whole.
  Moment(Value turn, std::int64_t count, bool is_reversed, Value lengths)
      : time_(is_reversed ? scalar_like(turn, count - 1) - turn : turn),
        zero_(scalar_like(turn, 0)) {
    if (lengths.builder != nullptr) is_active_ = time_ < reshape(lengths, {lengths.size(0), 1});
  }

  [[nodiscard]] Value of(Value sequence) const {
    return as_rows(
        dynamic_slice(sequence, {time_, zero_, zero_}, {1, sequence.size(1), sequence.size(2)}));
  }
  [[nodiscard]] Value put(Value sequence, Value rows) const {
    const Value update = convert(or_else(rows, 0), sequence.dtype());
    return dynamic_update_slice(sequence, reshape(update, {1, rows.size(0), rows.size(1)}),
                                {time_, zero_, zero_});
  }
  /// `other` for the sequences that have ended.
  [[nodiscard]] Value or_else(Value rows, const ir::Term& other) const {
    return is_active_.builder != nullptr ? select(is_active_, rows, other) : rows;
  }

 private:
  Value time_;
  Value zero_;
  Value is_active_;
};

/// A loop over time whose state may have gaps: values with no builder.
template <std::size_t kCount>
void over_time(Context& op, bool is_reversed, std::array<Value, kCount>& state, const auto& turn) {
  const auto is_there = [](const Value& value) { return value.builder != nullptr; };
  const auto pack = [&](const std::array<Value, kCount>& all, Value lengths) {
    Values present;
    std::ranges::copy_if(all, std::back_inserter(present), is_there);
    if (is_there(lengths)) present.push_back(lengths);
    return present;
  };
  const auto unpack = [&](const Values& present) {
    std::array<Value, kCount> all;
    auto next = present.begin();
    for (std::size_t i = 0; i < kCount; ++i) all.at(i) = is_there(state.at(i)) ? *next++ : Value();
    return all;
  };
  const std::int64_t count = op.raw("input").size(0);
  const Values end =
      ir::repeat(count, pack(state, op.optional("lengths")), [&](Value i, const Values& now) {
        const Value lengths = op.has("lengths") ? now.back() : Value();
        std::array<Value, kCount> all = unpack(now);
        turn(Moment(i, count, is_reversed, lengths), all);
        return pack(all, lengths);
      });
  state = unpack(end);
}

Value tensor_if(Context& op, std::string_view name) {
  return op.has(name) ? wide(op.raw(name)) : Value();
}

Value zeros(const Context& op, DType dtype, const Shape& shape) {
  return constant(op.builder(), {dtype, shape}, 0.0);
}

Results forward(Context& op, Cell cell) {
  const Value input = op.raw("input");
  const Value hx = tensor_if(op, "hx");
  const Shape shape{input.size(0), hx.size(0), hx.size(1)};
  const std::int64_t width = (cell == Cell::Lstm ? op.raw("cx") : hx).size(1);
  const std::int64_t saved = (saved_blocks(cell) - 1) * width + hx.size(1);
  Value projected = dot(as_rows(input), 1, op.raw("weight_ih"), 1);
  if (op.has("bias_ih")) projected = projected + tensor_if(op, "bias_ih");
  std::array state{
      hx,
      tensor_if(op, "cx"),
      zeros(op, op.result().dtype, shape),
      op.gives("workspace") ? zeros(op, hx.dtype(), {shape[0], shape[1], saved}) : Value(),
      reshape(projected, {shape[0], shape[1], projected.size(1)}),
      tensor_if(op, "weight_hh"),
      tensor_if(op, "bias_hh"),
      tensor_if(op, "weight_hr")};
  over_time(op, op.flag("reverse"), state, [&](const Moment& now, auto& all) {
    auto& [h, c, output, workspace, input_gates, weight, bias, projection] = all;
    Value hidden_gates = dot(h, 1, weight, 1);
    if (bias.builder != nullptr) hidden_gates = hidden_gates + bias;
    cells::Stepped next = step(cell, now.of(input_gates), hidden_gates, h, c);
    if (projection.builder != nullptr) next.hy = dot(next.hy, 1, projection, 1);
    output = now.put(output, next.hy);
    if (workspace.builder != nullptr) workspace = now.put(workspace, next.workspace);
    h = now.or_else(next.hy, h);
    if (cell == Cell::Lstm) c = now.or_else(next.cy, c);
  });
  if (cell == Cell::Lstm) return {state[2], state[0], state[1], state[3]};
  return {state[2], state[0], state[3]};
}

Results backward(Context& op, Cell cell) {
  const Value input = op.raw("input");
  const Value saved = op.raw("workspace");
  const Value weight_hh = tensor_if(op, "weight_hh");
  const bool is_projected = op.has("weight_hr");
  const std::int64_t narrowed = weight_hh.size(1);
  const std::int64_t width = is_projected ? op.raw("weight_hr").size(1) : narrowed;
  const auto given = [&](const char* name, std::int64_t size) {
    return op.has(name) ? tensor_if(op, name) : zeros(op, saved.dtype(), {input.size(1), size});
  };
  const auto blank = [&](std::int64_t size) {
    return zeros(op, saved.dtype(), {input.size(0), input.size(1), size});
  };
  std::array state{given("grad_hy", narrowed),
                   cell == Cell::Lstm ? given("grad_cy", width) : Value(),
                   blank(weight_hh.size(0)),
                   cell == Cell::Gru ? blank(weight_hh.size(0)) : Value(),
                   is_projected ? blank(narrowed) : Value(),
                   op.optional("grad_output"),
                   saved,
                   weight_hh,
                   tensor_if(op, "weight_hr")};
  over_time(op, !op.flag("reverse"), state, [&](const Moment& now, auto& all) {
    auto& [h, c, input_gates, hidden_gates, totals, grad_output, workspace, weight, projection] =
        all;
    Value grad_hy = grad_output.builder != nullptr ? h + wide(now.of(grad_output)) : h;
    if (is_projected) {
      totals = now.put(totals, grad_hy);
      grad_hy = dot(grad_hy, 1, projection, 0);
    }
    const cells::Gradients found = step_backward(cell, grad_hy, c, now.of(workspace));
    input_gates = now.put(input_gates, found.input_gates);
    if (cell == Cell::Gru) hidden_gates = now.put(hidden_gates, found.hidden_gates);
    const Value through_gates = dot(found.hidden_gates, 1, weight, 0);
    h = now.or_else(cell == Cell::Gru ? through_gates + found.state : through_gates, h);
    if (cell == Cell::Lstm) c = now.or_else(found.state, c);
  });

  const Value input_gates = as_rows(state[2]);
  const Value hidden_gates = cell == Cell::Gru ? as_rows(state[3]) : input_gates;
  const Value states = narrow(as_rows(saved), 1, block_of_hx(cell) * width, narrowed);
  Values results{dot(input_gates, 1, tensor_if(op, "weight_ih"), 0),
                 state[0],
                 dot(input_gates, 0, wide(as_rows(input)), 0),
                 dot(hidden_gates, 0, states, 0),
                 sum(input_gates, {0}),
                 sum(hidden_gates, {0})};
  if (cell == Cell::Lstm) results.insert(results.begin() + 2, state[1]);
  if (is_projected) {
    const auto [out, cx, cy] = replay(as_rows(saved), width);
    results.push_back(dot(as_rows(state[4]), 0, out * tanh(cy), 0));
  }
  return results;
}

Splits by_sequence(const Call& call) {
  // Over time, or of one state. The weights' gradients are summed.
  std::vector<std::string_view> results;
  for (const std::string& name : call.entry->traits.result_names) {
    const bool is_state = name.ends_with('x') || name.ends_with('y');
    const bool is_sum = name.starts_with("grad_weight") || name.starts_with("grad_bias");
    results.emplace_back(is_sum ? "" : is_state ? "b" : ".b");
  }
  return split_by_letters(call,
                          {{"input", ".b"},
                           {"grad_output", ".b"},
                           {"workspace", ".b"},
                           {"hx", "b"},
                           {"cx", "b"},
                           {"grad_hy", "b"},
                           {"grad_cy", "b"},
                           {"lengths", "b"}},
                          results);
}

}  // namespace

[[maybe_unused]] static const bool kAreExtended =
    extend_by("lstm", 2, {"weight_hr"}) && extend_by("lstm_backward", 2, {"weight_hr"});

WHOLEOP_COMPOSITE(lstm, 2,
                  .signature =
                      "(input, hx, cx, weight_ih, weight_hh, bias_ih?, bias_hh?, "
                      "lengths?, weight_hr?){reverse: bool} -> (output, hy, cy, workspace)",
                  .result_names = {"output", "hy", "cy", "workspace"}, .multiplies = true,
                  .splits = by_sequence) {
  return forward(op, Cell::Lstm);
}

WHOLEOP_COMPOSITE(lstm_backward, 2,
                  .signature =
                      "(grad_output?, grad_hy?, grad_cy?, input, weight_ih, weight_hh, workspace, "
                      "lengths?, weight_hr?){reverse: bool} -> (grad_input, grad_hx, grad_cx, "
                      "grad_weight_ih, grad_weight_hh, grad_bias_ih, grad_bias_hh, grad_weight_hr)",
                  .result_names = {"grad_input", "grad_hx", "grad_cx", "grad_weight_ih",
                                   "grad_weight_hh", "grad_bias_ih", "grad_bias_hh",
                                   "grad_weight_hr"},
                  .multiplies = true, .splits = by_sequence) {
  return backward(op, Cell::Lstm);
}

WHOLEOP_COMPOSITE(gru, 1,
                  .signature =
                      "(input, hx, weight_ih, weight_hh, bias_ih?, bias_hh?, lengths?){reverse: "
                      "bool} -> (output, hy, workspace)",
                  .result_names = {"output", "hy", "workspace"}, .multiplies = true,
                  .splits = by_sequence) {
  return forward(op, Cell::Gru);
}

WHOLEOP_COMPOSITE(
    gru_backward, 1,
    .signature =
        "(grad_output?, grad_hy?, input, weight_ih, weight_hh, workspace, lengths?){reverse: bool} "
        "-> (grad_input, grad_hx, grad_weight_ih, grad_weight_hh, grad_bias_ih, grad_bias_hh)",
    .result_names = {"grad_input", "grad_hx", "grad_weight_ih", "grad_weight_hh", "grad_bias_ih",
                     "grad_bias_hh"},
    .multiplies = true, .splits = by_sequence) {
  return backward(op, Cell::Gru);
}

// `nonlinearity` is "tanh" or "relu".
WHOLEOP_COMPOSITE(rnn, 1,
                  .signature =
                      "(input, hx, weight_ih, weight_hh, bias_ih?, bias_hh?, lengths?){reverse: "
                      "bool, nonlinearity: string} -> (output, hy, workspace)",
                  .result_names = {"output", "hy", "workspace"}, .multiplies = true,
                  .splits = by_sequence) {
  return forward(op, plain_cell(op));
}

WHOLEOP_COMPOSITE(rnn_backward, 1,
                  .signature =
                      "(grad_output?, grad_hy?, input, weight_ih, weight_hh, workspace, "
                      "lengths?){reverse: bool, nonlinearity: string} -> (grad_input, grad_hx, "
                      "grad_weight_ih, grad_weight_hh, grad_bias_ih, grad_bias_hh)",
                  .result_names = {"grad_input", "grad_hx", "grad_weight_ih", "grad_weight_hh",
                                   "grad_bias_ih", "grad_bias_hh"},
                  .multiplies = true, .splits = by_sequence) {
  return backward(op, plain_cell(op));
}

}  // namespace wholeop::ops
