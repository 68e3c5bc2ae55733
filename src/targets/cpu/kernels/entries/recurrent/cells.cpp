// The elementwise parts of LSTM and GRU cells, and their gradients.
#include "targets/cpu/kernels/entries/recurrent/cells.h"

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/sums.h"

namespace wholeop::kernels::recurrent {
namespace {

/// An LSTM cell's workspace has only the gates.
template <typename Cell>
constexpr std::int64_t kCellSaves = kIsLstm<Cell> ? Cell::kGates : Cell::kSaved;

/// The rows and the hidden units, from a matrix that is this many blocks wide.
ir::Shape plan_sizes(Plan& plan, const ir::Type& matrix, std::int64_t blocks) {
  require(matrix.rank() == 2, "the gates must be a matrix");
  ir::Shape sizes{matrix.shape[0], matrix.shape[1] / blocks};
  plan.set("sizes", ir::dense_array(sizes));
  return sizes;
}

void for_rows(const Call& call, const auto& body) {
  const auto sizes = call.integers("sizes");
  call.parallel_for(sizes[0], grain_for(4 * sizes[1]), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row)
      for_units(0, sizes[1], [&](auto at) { body(at, row * sizes[1], sizes[1]); });
  });
}

template <typename Cell>
void plan_forward(Plan& plan) {
  const ir::Shape state = plan_sizes(plan, plan.next_operand(), Cell::kGates);
  const std::int64_t gates = Cell::kGates * state[1];
  for (const char* name : {"input_gates", "hidden_gates"}) plan.floats(name, {state[0], gates});
  plan.floats("state", state);
  for (const char* name : {"input_bias", "hidden_bias"}) plan.optional_floats(name, {gates});
  plan.float_result("hy", state);
  if (kIsLstm<Cell>) plan.float_result("cy", state);
  plan.float_result("workspace", {state[0], kCellSaves<Cell> * state[1]});
}

template <typename Cell>
void forward(const Call& call) {
  const Input input = call.input("input_gates");
  const Input hidden = call.input("hidden_gates");
  const Input state = call.input("state");
  const Input input_bias = call.input("input_bias");
  const Input hidden_bias = call.input("hidden_bias");
  const Output hy = call.output("hy");
  const Output cy = call.output("cy");
  const Output workspace = call.output("workspace");
  constexpr std::int64_t kGates = Cell::kGates;
  for_rows(call, [=](auto at, std::int64_t place, std::int64_t width) {
    Lanes h = at.load(state + place);
    Lanes c = h;
    const auto saved = Cell::step(
        load_blocks<kGates>(at, input + kGates * place, width, input_bias, width),
        load_blocks<kGates>(at, hidden + kGates * place, width, hidden_bias, width), h, c);
    at.store(hy + place, h);
    if (cy) at.store(cy + place, c);
    store_blocks(at, workspace + kCellSaves<Cell> * place, width, saved, kCellSaves<Cell>);
  });
}

/// The body needs the gates' gradients for those of the biases.
void plan_gradients(Plan& plan, std::initializer_list<const char*> gates, const char* state,
                    std::initializer_list<const char*> biases, const ir::Shape& sizes,
                    std::int64_t blocks) {
  for (const char* name : gates) {
    require(plan.gives(name), "the gates' gradients must be among the results");
    plan.float_result(name, {sizes[0], blocks * sizes[1]});
  }
  plan.optional_float_result(state, sizes);
  for (const char* name : biases) plan.optional_float_result(name, {blocks * sizes[1]});
}

void add_bias_gradient(const Call& call, Input gates, std::int64_t blocks, const char* name) {
  const auto sizes = call.integers("sizes");
  if (const Output bias = call.output(name))
    add_rows(call, gates, sizes[0], blocks * sizes[1], bias);
}

void plan_lstm_backward(Plan& plan) {
  const ir::Shape state = plan_sizes(plan, plan.next_operand(), 1);
  for (const char* name : {"grad_hy", "grad_cy"}) plan.optional_floats(name, state);
  for (const char* name : {"cx", "cy"}) plan.floats(name, state);
  plan.floats("workspace", {state[0], 4 * state[1]});
  plan_gradients(plan, {"grad_gates"}, "grad_cx", {"grad_bias"}, state, 4);
}

void lstm_backward(const Call& call) {
  const Input grad_hy = call.input("grad_hy");
  const Input grad_cy = call.input("grad_cy");
  const Input cx = call.input("cx");
  const Input cy = call.input("cy");
  const Input workspace = call.input("workspace");
  const Output gates = call.output("grad_gates");
  const Output grad_cx = call.output("grad_cx");
  for_rows(call, [=](auto at, std::int64_t place, std::int64_t width) {
    const auto [in, forget, cell, out] = load_blocks<4>(at, workspace + 4 * place, width);
    Lanes c = load_any(at, grad_cy + place);
    store_blocks(at, gates + 4 * place, width,
                 Lstm::gates_gradient({in, forget, cell, out, at.load(cx + place), 0.0F},
                                      at.load(cy + place), load_any(at, grad_hy + place), c));
    if (grad_cx) at.store(grad_cx + place, c);
  });
  add_bias_gradient(call, gates, 4, "grad_bias");
}

void plan_gru_backward(Plan& plan) {
  const ir::Shape state = plan_sizes(plan, plan.next_operand(), 1);
  plan.floats("grad_hy", state);
  plan.floats("workspace", {state[0], 5 * state[1]});
  plan_gradients(plan, {"grad_input_gates", "grad_hidden_gates"}, "grad_hx",
                 {"grad_input_bias", "grad_hidden_bias"}, state, 3);
}

void gru_backward(const Call& call) {
  const Input grad_hy = call.input("grad_hy");
  const Input workspace = call.input("workspace");
  const Output input_gates = call.output("grad_input_gates");
  const Output hidden_gates = call.output("grad_hidden_gates");
  const Output grad_hx = call.output("grad_hx");
  for_rows(call, [=](auto at, std::int64_t place, std::int64_t width) {
    Lanes h = at.load(grad_hy + place);
    Blocks<3> input;
    Blocks<3> hidden;
    Gru::step_back(load_blocks<5>(at, workspace + 5 * place, width), h, h, input, hidden);
    store_blocks(at, input_gates + 3 * place, width, input);
    store_blocks(at, hidden_gates + 3 * place, width, hidden);
    if (grad_hx) at.store(grad_hx + place, h);
  });
  add_bias_gradient(call, input_gates, 3, "grad_input_bias");
  add_bias_gradient(call, hidden_gates, 3, "grad_hidden_bias");
}

const Registration kLstm("lstm_cell",
                         {.version = 1, .plan = plan_forward<Lstm>, .run = forward<Lstm>});
const Registration kGru("gru_cell", {.version = 1, .plan = plan_forward<Gru>, .run = forward<Gru>});
const Registration kLstmBackward("lstm_cell_backward",
                                 {.version = 1, .plan = plan_lstm_backward, .run = lstm_backward});
const Registration kGruBackward("gru_cell_backward",
                                {.version = 1, .plan = plan_gru_backward, .run = gru_backward});

}  // namespace
}  // namespace wholeop::kernels::recurrent
