// Whole recurrent layers. The products with the input cover all time steps at once. The hidden
// weights are packed once, and each step multiplies by them and applies the cell while the sums are
// in the cache.
#include <algorithm>
#include <array>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/recurrent/cells.h"
#include "targets/cpu/kernels/entries/recurrent/layer.h"
#include "targets/cpu/kernels/entries/recurrent/projected.h"

namespace wholeop::kernels::recurrent {
namespace {

template <typename Cell>
Sizes plan_sizes(Plan& plan, const ir::Type& input, const ir::Type& weight_hh) {
  require(input.rank() == 3 && weight_hh.rank() == 2,
          "the input must have 3 dimensions, and the weights 2");
  constexpr std::int64_t kGates = Cell::kGates;
  const bool is_projected = kIsLstm<Cell> && plan.has("weight_hr");
  const std::int64_t state = weight_hh.shape[1];
  const std::int64_t hidden = is_projected ? weight_hh.shape[0] / kGates : state;
  const std::int64_t saved = (std::int64_t{Cell::kSaved} - 1) * hidden + state;
  const Sizes sizes{input.shape[0], input.shape[1],  input.shape[2], hidden,
                    state,          kGates * hidden, saved};
  plan.set("sizes", ir::dense_array({sizes.time, sizes.batch, sizes.features, sizes.hidden,
                                     sizes.state, sizes.gates, sizes.saved}));
  plan.set("reverse", plan.attribute("reverse").as<bool>());
  if (Cell::kGates == 1)
    plan.set("relu", plan.attribute("nonlinearity").as<std::string>() == "relu");
  return sizes;
}

void plan_weights(Plan& plan, const Sizes& n) {
  plan.floats("weight_ih", {n.gates, n.features});
  plan.floats("weight_hh", {n.gates, n.state});
}

/// Gives whether the layer has a projection.
template <typename Cell>
bool plan_last_operands(Plan& plan, const Sizes& n) {
  if (plan.has("lengths")) plan.operand("lengths", {ir::DType::I64, {n.batch}});
  if (!kIsLstm<Cell> || !plan.has("weight_hr")) return false;
  plan.floats("weight_hr", {n.state, n.hidden});
  return true;
}

ir::Type workspace_type(const Sizes& n) { return {ir::DType::F32, {n.time, n.batch, n.saved}}; }

template <typename Cell>
void plan_forward(Plan& plan) {
  const Sizes n =
      plan_sizes<Cell>(plan, plan.next_operand(), plan.next_operand(kIsLstm<Cell> ? 4 : 3));
  plan.floats("input", {n.time, n.batch, n.features});
  plan.floats("hx", {n.batch, n.state});
  if (kIsLstm<Cell>) plan.floats("cx", {n.batch, n.hidden});
  plan_weights(plan, n);
  for (const char* name : {"bias_ih", "bias_hh"}) plan.optional_floats(name, {n.gates});
  plan_last_operands<Cell>(plan, n);
  plan.optional_float_result("output", {n.time, n.batch, n.state});
  plan.optional_float_result("hy", {n.batch, n.state});
  plan.optional_float_result("cy", {n.batch, n.hidden});
  if (plan.gives("workspace")) plan.result("workspace", workspace_type(n));
  plan.reserve_scratch(n.rows() * n.gates);
}

template <typename Cell>
void plan_backward(Plan& plan) {
  const auto given =
      static_cast<size_t>(std::ranges::count_if(std::array{"grad_output", "grad_hy", "grad_cy"},
                                                [&](const char* name) { return plan.has(name); }));
  const Sizes n = plan_sizes<Cell>(plan, plan.next_operand(given), plan.next_operand(given + 2));
  plan.optional_floats("grad_output", {n.time, n.batch, n.state});
  plan.optional_floats("grad_hy", {n.batch, n.state});
  plan.optional_floats("grad_cy", {n.batch, n.hidden});
  plan.floats("input", {n.time, n.batch, n.features});
  plan_weights(plan, n);
  plan.operand("workspace", workspace_type(n));
  const bool is_projected = plan_last_operands<Cell>(plan, n);
  plan.optional_float_result("grad_input", {n.time, n.batch, n.features});
  plan.optional_float_result("grad_hx", {n.batch, n.state});
  plan.optional_float_result("grad_cx", {n.batch, n.hidden});
  plan.optional_float_result("grad_weight_ih", {n.gates, n.features});
  plan.optional_float_result("grad_weight_hh", {n.gates, n.state});
  for (const char* name : {"grad_bias_ih", "grad_bias_hh"})
    plan.optional_float_result(name, {n.gates});
  if (is_projected) plan.optional_float_result("grad_weight_hr", {n.state, n.hidden});
  const std::int64_t more = is_projected ? n.state + n.hidden : kIsGru<Cell> ? n.gates : 0;
  plan.reserve_scratch(n.rows() * (n.gates + more));
}

template <typename Cell>
void forward(const Call& call) {
  const Layer layer(call, false);
  const Sizes n = layer.n;
  const float* const of_input = layer.multiply_input();
  const Weights weights = layer.gate_weights();

  // The hidden state of even turns, that of odd ones, and the cell state.
  const std::int64_t size = n.batch * n.hidden;
  const Buffer state(3 * size);
  const auto hidden_at = [&](std::int64_t turn) { return state.data() + turn % 2 * size; };
  float* const cells = state.data() + 2 * size;
  layer.start(hidden_at(0), n.hidden, "hx");
  layer.start(cells, n.hidden, "cx");
  const Input input_bias = call.input("bias_ih");
  const Input hidden_bias = call.input("bias_hh");
  const Output output = call.output("output");
  const Output workspace = call.output("workspace");
  constexpr std::int64_t kGates = Cell::kGates;
  const auto step = [&](const Piece& piece) {
    alignas(64) std::array<float, kMostRows * kGates * kPanelWidth> sums;
    layer.multiply(piece, piece.turn, hidden_at(piece.turn), weights, sums.data());
    const std::int64_t unit = piece.unit;
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t line = layer.time_of(piece.turn) * n.batch + row;
      const std::int64_t place = row * n.hidden + unit;
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, piece.width, [&](auto at) {
        Lanes h = at.load(hidden_at(piece.turn) + place);
        Lanes c = at.load(cells + place);
        Blocks<Cell::kSaved> saved;
        saved.fill(0.0F);
        if (is_active) {
          saved =
              Cell::step(load_blocks<kGates>(at, of_input + line * n.gates + unit, n.hidden,
                                             input_bias + unit, n.hidden),
                         load_blocks<kGates>(at, &sums[(row - piece.top) * kGates * kPanelWidth],
                                             kPanelWidth, hidden_bias + unit, n.hidden),
                         h, c);
        }
        at.store(hidden_at(piece.turn + 1) + place, h);
        if (kIsLstm<Cell>) at.store(cells + place, c);
        if (output) at.store(output + (line * n.hidden + unit), is_active ? h : 0.0F);
        if (workspace) store_blocks(at, workspace + (line * n.saved + unit), n.hidden, saved);
      });
    }
  };
  layer.run(n.time, {{n.hidden, step}});
  layer.finish(hidden_at(n.time), n.hidden, "hy");
  layer.finish(cells, n.hidden, "cy");
}

template <typename Cell>
void backward(const Call& call) {
  const Layer layer(call, true);
  const Sizes n = layer.n;
  float* const input_gates = call.scratch();
  float* const hidden_gates = input_gates + (kIsGru<Cell> ? n.rows() * n.gates : 0);
  const Weights weights(call, {call.input("weight_hh"), n.hidden, 1}, n.gates, n.hidden);

  const Buffer state(2 * n.batch * n.hidden);
  float* const hidden = state.data();
  float* const cells = hidden + n.batch * n.hidden;
  layer.start(hidden, n.hidden, "grad_hy");
  layer.start(cells, n.hidden, "grad_cy");
  const Input grad_output = call.input("grad_output");
  const Input workspace = call.input("workspace");
  constexpr std::int64_t kSaved = Cell::kSaved;
  // Each turn first adds what the turn before sends through the hidden weights, so one more
  // follows.
  const auto step = [&](const Piece& piece) {
    alignas(64) std::array<float, kMostRows * kPanelWidth> sums;
    const std::int64_t before = piece.turn - 1;
    if (before >= 0)
      layer.multiply(piece, before, hidden_gates + layer.time_of(before) * n.batch * n.gates,
                     weights, sums.data());
    const std::int64_t unit = piece.unit;
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t line = layer.time_of(piece.turn) * n.batch + row;
      const std::int64_t place = row * n.hidden + unit;
      const bool was_active = layer.is_active(before, row);
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, piece.width, [&](auto at) {
        Lanes h = at.load(hidden + place);
        Lanes c = at.load(cells + place);
        if (was_active) h = h + at.load(&sums[(row - piece.top) * kPanelWidth]);
        Blocks<Cell::kGates> of_input;
        of_input.fill(0.0F);
        Blocks<Cell::kGates> of_hidden = of_input;
        if (is_active) {
          h = h + load_any(at, grad_output + (line * n.hidden + unit));
          Cell::step_back(load_blocks<kSaved>(at, workspace + (line * n.saved + unit), n.hidden), h,
                          c, of_input, of_hidden);
        }
        at.store(hidden + place, h);
        if (kIsLstm<Cell>) at.store(cells + place, c);
        if (piece.turn == n.time) return;
        store_blocks(at, input_gates + line * n.gates + unit, n.hidden, of_input);
        if (kIsGru<Cell>)
          store_blocks(at, hidden_gates + line * n.gates + unit, n.hidden, of_hidden);
      });
    }
  };
  layer.run(n.time + 1, {{n.hidden, step}});
  layer.finish(hidden, n.hidden, "grad_hx");
  layer.finish(cells, n.hidden, "grad_cx");
  layer.finish_backward(input_gates, hidden_gates, Cell::kBlockOfHx);
}

void lstm_forward(const Call& call) {
  (call.input("weight_hr") ? projected_forward : forward<Lstm>)(call);
}
void lstm_backward(const Call& call) {
  (call.input("weight_hr") ? projected_backward : backward<Lstm>)(call);
}

void plain_forward(const Call& call) {
  (call.flag("relu") ? forward<Plain<true>> : forward<Plain<false>>)(call);
}
void plain_backward(const Call& call) {
  (call.flag("relu") ? backward<Plain<true>> : backward<Plain<false>>)(call);
}

const Registration kLstm(
    "lstm", {.version = 2, .plan = plan_forward<Lstm>, .run = lstm_forward, .earlier_versions = 1});
const Registration kGru("gru", {.version = 1, .plan = plan_forward<Gru>, .run = forward<Gru>});
const Registration kPlain("rnn",
                          {.version = 1, .plan = plan_forward<Plain<false>>, .run = plain_forward});
const Registration kLstmBackward("lstm_backward", {.version = 2,
                                                   .plan = plan_backward<Lstm>,
                                                   .run = lstm_backward,
                                                   .earlier_versions = 1});
const Registration kGruBackward("gru_backward",
                                {.version = 1, .plan = plan_backward<Gru>, .run = backward<Gru>});
const Registration kPlainBackward("rnn_backward", {.version = 1,
                                                   .plan = plan_backward<Plain<false>>,
                                                   .run = plain_backward});

}  // namespace
}  // namespace wholeop::kernels::recurrent
