#include "targets/cpu/kernels/entries/recurrent/projected.h"

#include <array>

#include "targets/cpu/kernels/entries/recurrent/cells.h"
#include "targets/cpu/kernels/entries/recurrent/layer.h"
#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels::recurrent {
namespace {

constexpr std::int64_t kGates = Lstm::kGates;
/// The blocks of the workspace that come before the hidden state.
constexpr std::int64_t kOfCell = Lstm::kBlockOfHx;

}  // namespace

void projected_forward(const Call& call) {
  const Layer layer(call, false);
  const Sizes n = layer.n;
  const float* const of_input = layer.multiply_input();
  const Weights weights = layer.gate_weights();
  const Weights projection(call, {call.input("weight_hr"), 1, n.hidden}, n.hidden, n.state);

  const Buffer memory(n.batch * (2 * n.hidden + n.state));
  float* const cells = memory.data();
  float* const unprojected = cells + n.batch * n.hidden;
  float* const hidden = unprojected + n.batch * n.hidden;
  layer.start(hidden, n.state, "hx");
  layer.start(cells, n.hidden, "cx");
  const Input input_bias = call.input("bias_ih");
  const Input hidden_bias = call.input("bias_hh");
  const Output output = call.output("output");
  const Output workspace = call.output("workspace");

  const auto step = [&](const Piece& piece) {
    alignas(64) std::array<float, kMostRows * kGates * kPanelWidth> sums;
    layer.multiply(piece, piece.turn, hidden, weights, sums.data());
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t line = layer.time_of(piece.turn) * n.batch + row;
      const std::int64_t place = row * n.hidden + piece.unit;
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, piece.width, [&](auto at) {
        Lanes h = 0.0F;
        Lanes c = at.load(cells + place);
        Blocks<Lstm::kSaved> saved;
        saved.fill(0.0F);
        if (is_active) {
          saved =
              Lstm::step(load_blocks<kGates>(at, of_input + line * n.gates + piece.unit, n.hidden,
                                             input_bias + piece.unit, n.hidden),
                         load_blocks<kGates>(at, &sums[(row - piece.top) * kGates * kPanelWidth],
                                             kPanelWidth, hidden_bias + piece.unit, n.hidden),
                         h, c);
        }
        at.store(unprojected + place, h);
        at.store(cells + place, c);
        if (workspace)
          store_blocks(at, workspace + (line * n.saved + piece.unit), n.hidden, saved, kOfCell);
      });
    }
  };
  const auto project = [&](const Piece& piece) {
    alignas(64) std::array<float, kMostRows * kPanelWidth> sums;
    layer.multiply(piece, piece.turn, unprojected, projection, sums.data());
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t line = layer.time_of(piece.turn) * n.batch + row;
      float* const state = hidden + row * n.state + piece.unit;
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, piece.width, [&](auto at) {
        const Lanes h = is_active ? at.load(&sums[(row - piece.top) * kPanelWidth]) : 0.0F;
        if (workspace) {
          at.store(workspace + (line * n.saved + kOfCell * n.hidden + piece.unit),
                   is_active ? at.load(state) : 0.0F);
        }
        if (is_active) at.store(state, h);
        if (output) at.store(output + (line * n.state + piece.unit), h);
      });
    }
  };
  layer.run(n.time, {{n.hidden, step}, {n.state, project}});
  layer.finish(hidden, n.state, "hy");
  layer.finish(cells, n.hidden, "cy");
}

void projected_backward(const Call& call) {
  const Layer layer(call, true);
  const Sizes n = layer.n;
  float* const gates = call.scratch();
  float* const totals = gates + n.rows() * n.gates;
  float* const unprojected = totals + n.rows() * n.state;
  const Weights weights(call, {call.input("weight_hh"), n.state, 1}, n.gates, n.state);
  const Weights projection(call, {call.input("weight_hr"), n.hidden, 1}, n.state, n.hidden);

  const Buffer memory(n.batch * (n.hidden + n.state));
  float* const cells = memory.data();
  float* const hidden = cells + n.batch * n.hidden;
  layer.start(hidden, n.state, "grad_hy");
  layer.start(cells, n.hidden, "grad_cy");
  const Input grad_output = call.input("grad_output");
  const Input workspace = call.input("workspace");

  // Each turn first adds what the turn before sends through the hidden weights, so one more
  // follows.
  const auto add_up = [&](const Piece& piece) {
    alignas(64) std::array<float, kMostRows * kPanelWidth> sums;
    const std::int64_t before = piece.turn - 1;
    if (before >= 0) {
      layer.multiply(piece, before, gates + layer.time_of(before) * n.batch * n.gates, weights,
                     sums.data());
    }
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t place = (layer.time_of(piece.turn) * n.batch + row) * n.state + piece.unit;
      float* const state = hidden + row * n.state + piece.unit;
      const bool was_active = layer.is_active(before, row);
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, piece.width, [&](auto at) {
        Lanes h = at.load(state);
        if (was_active) h = h + at.load(&sums[(row - piece.top) * kPanelWidth]);
        at.store(state, is_active ? 0.0F : h);
        if (piece.turn < n.time)
          at.store(totals + place, is_active ? h + load_any(at, grad_output + place) : 0.0F);
      });
    }
  };
  const auto step = [&](const Piece& piece) {
    if (piece.turn == n.time) return;
    alignas(64) std::array<float, kMostRows * kPanelWidth> sums;
    const std::int64_t first = layer.time_of(piece.turn) * n.batch;
    layer.multiply(piece, piece.turn, totals + first * n.state, projection, sums.data());
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t line = first + row;
      float* const state = cells + row * n.hidden + piece.unit;
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, piece.width, [&](auto at) {
        Blocks<kGates> found;
        found.fill(0.0F);
        Lanes given = 0.0F;
        if (is_active) {
          const auto [in, forget, cell, out, cx] =
              load_blocks<kOfCell>(at, workspace + (line * n.saved + piece.unit), n.hidden);
          const Blocks<Lstm::kSaved> saved{in, forget, cell, out, cx, 0.0F};
          const Lanes cy = Lstm::cy_of(saved);
          Lanes c = at.load(state);
          found =
              Lstm::gates_gradient(saved, cy, at.load(&sums[(row - piece.top) * kPanelWidth]), c);
          at.store(state, c);
          given = out * tanh(cy);
        }
        store_blocks(at, gates + line * n.gates + piece.unit, n.hidden, found);
        at.store(unprojected + line * n.hidden + piece.unit, given);
      });
    }
  };
  layer.run(n.time + 1, {{n.state, add_up}, {n.hidden, step}});
  layer.finish(hidden, n.state, "grad_hx");
  layer.finish(cells, n.hidden, "grad_cx");
  layer.finish_backward(gates, gates, kOfCell);
  if (const Output result = call.output("grad_weight_hr")) {
    compute(
        call,
        matrix::Product{
            {totals, 1, n.state}, {unprojected, n.hidden, 1}, n.state, n.rows(), n.hidden, result});
  }
}

}  // namespace wholeop::kernels::recurrent
