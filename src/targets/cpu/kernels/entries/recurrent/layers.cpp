// Whole recurrent layers. The products with the input cover all time steps at once. The hidden
// weights are packed once, and each step multiplies by them and applies the cell while the sums are
// in the cache.
#include <algorithm>
#include <array>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/recurrent/cells.h"
#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/matrix/product.h"

namespace wholeop::kernels::recurrent {
namespace {

using matrix::kPanelWidth;
using matrix::Unit;

constexpr std::int64_t kMostRows = 48;

struct Sizes {
  std::int64_t time;
  std::int64_t batch;
  std::int64_t features;
  std::int64_t hidden;
  /// The width of all gates together.
  std::int64_t gates;

  [[nodiscard]] std::int64_t rows() const { return time * batch; }
};

template <typename Cell>
Sizes plan_sizes(Plan& plan, const ir::Type& input, const ir::Type& weight_hh) {
  require(input.rank() == 3 && weight_hh.rank() == 2,
          "the input must have 3 dimensions, and the weights 2");
  const Sizes sizes{input.shape[0], input.shape[1], input.shape[2], weight_hh.shape[1],
                    std::int64_t{Cell::kGates} * weight_hh.shape[1]};
  plan.set("sizes",
           ir::dense_array({sizes.time, sizes.batch, sizes.features, sizes.hidden, sizes.gates}));
  plan.set("reverse", plan.attribute("reverse").as<bool>());
  if (Cell::kGates == 1)
    plan.set("relu", plan.attribute("nonlinearity").as<std::string>() == "relu");
  return sizes;
}

void plan_weights(Plan& plan, const Sizes& n) {
  plan.floats("weight_ih", {n.gates, n.features});
  plan.floats("weight_hh", {n.gates, n.hidden});
}

void plan_lengths(Plan& plan, const Sizes& n) {
  if (plan.has("lengths")) plan.operand("lengths", {ir::DType::I64, {n.batch}});
}

template <typename Cell>
ir::Type workspace_type(const Sizes& n) {
  return {ir::DType::F32, {n.time, n.batch, std::int64_t{Cell::kSaved} * n.hidden}};
}

template <typename Cell>
void plan_forward(Plan& plan) {
  const Sizes n =
      plan_sizes<Cell>(plan, plan.next_operand(), plan.next_operand(kIsLstm<Cell> ? 4 : 3));
  plan.floats("input", {n.time, n.batch, n.features});
  plan.floats("hx", {n.batch, n.hidden});
  if (kIsLstm<Cell>) plan.floats("cx", {n.batch, n.hidden});
  plan_weights(plan, n);
  for (const char* name : {"bias_ih", "bias_hh"}) plan.optional_floats(name, {n.gates});
  plan_lengths(plan, n);
  plan.optional_float_result("output", {n.time, n.batch, n.hidden});
  for (const char* name : {"hy", "cy"}) plan.optional_float_result(name, {n.batch, n.hidden});
  if (plan.gives("workspace")) plan.result("workspace", workspace_type<Cell>(n));
  plan.reserve_scratch(n.rows() * n.gates);
}

template <typename Cell>
void plan_backward(Plan& plan) {
  const auto given =
      static_cast<size_t>(std::ranges::count_if(std::array{"grad_output", "grad_hy", "grad_cy"},
                                                [&](const char* name) { return plan.has(name); }));
  const Sizes n = plan_sizes<Cell>(plan, plan.next_operand(given), plan.next_operand(given + 2));
  plan.optional_floats("grad_output", {n.time, n.batch, n.hidden});
  for (const char* name : {"grad_hy", "grad_cy"}) plan.optional_floats(name, {n.batch, n.hidden});
  plan.floats("input", {n.time, n.batch, n.features});
  plan_weights(plan, n);
  plan.operand("workspace", workspace_type<Cell>(n));
  plan_lengths(plan, n);
  plan.optional_float_result("grad_input", {n.time, n.batch, n.features});
  for (const char* name : {"grad_hx", "grad_cx"})
    plan.optional_float_result(name, {n.batch, n.hidden});
  plan.optional_float_result("grad_weight_ih", {n.gates, n.features});
  plan.optional_float_result("grad_weight_hh", {n.gates, n.hidden});
  for (const char* name : {"grad_bias_ih", "grad_bias_hh"})
    plan.optional_float_result(name, {n.gates});
  plan.reserve_scratch(n.rows() * n.gates * (kIsGru<Cell> ? 2 : 1));
}

/// Some sequences and one panel of hidden units, in one turn.
struct Piece {
  std::int64_t turn;
  std::int64_t top;
  std::int64_t bottom;
  std::int64_t panel;
};

/// What the two passes share.
class Layer {
 public:
  Layer(const Call& call, bool is_backward)
      : call_(call),
        lengths_(call.operand<std::int64_t>("lengths")),
        is_reversed_(call.flag("reverse") != is_backward) {
    const auto sizes = call.integers("sizes");
    n = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  }

  [[nodiscard]] std::int64_t panels() const { return divide_up(n.hidden, kPanelWidth); }
  [[nodiscard]] std::int64_t width_of(std::int64_t panel) const {
    return std::min(kPanelWidth, n.hidden - panel * kPanelWidth);
  }
  [[nodiscard]] std::int64_t time_of(std::int64_t turn) const {
    return is_reversed_ ? n.time - 1 - turn : turn;
  }
  [[nodiscard]] bool is_active(std::int64_t turn, std::int64_t row) const {
    return turn >= 0 && turn < n.time && (lengths_ == nullptr || time_of(turn) < lengths_[row]);
  }

  /// Packs `count` parts of the hidden weights for each panel of units.
  void pack(std::int64_t count, std::int64_t depth,
            const std::function<matrix::Matrix(std::int64_t part, std::int64_t unit)>& source) {
    const std::int64_t size = matrix::right_size(Unit::Float32, depth, kPanelWidth);
    memory_ = Buffer(panels() * count * size);
    packed_.resize(panels() * count);
    call_.parallel_for(
        panels() * count, grain_for(size), [&](std::int64_t begin, std::int64_t end) {
          for (std::int64_t i = begin; i < end; ++i) {
            packed_[i] = as_right(Unit::Float32, source(i % count, i / count * kPanelWidth), depth,
                                  width_of(i / count), memory_.data() + i * size);
          }
        });
  }

  /// Multiplies the rows of `left` that are active in `turn` by each part, whose sums lie side by
  /// side.
  void multiply(const Piece& piece, std::int64_t turn, const float* left, std::int64_t depth,
                float* sums) const {
    std::int64_t bottom = piece.bottom;
    while (bottom > piece.top && !is_active(turn, bottom - 1)) --bottom;
    const std::int64_t count = std::ssize(packed_) / panels();
    for (std::int64_t part = 0; part < count && bottom > piece.top; ++part) {
      matrix::multiply({Unit::Float32, left + piece.top * depth, depth, bottom - piece.top, depth},
                       packed_[piece.panel * count + part], width_of(piece.panel),
                       {sums + part * kPanelWidth, count * kPanelWidth});
    }
  }

  /// A turn needs all units of the one before, but only of its own sequences.
  void run(std::int64_t turns, const std::function<void(const Piece&)>& step) const {
    // Up to here the weights stay in a core's own cache, and a turn is too short to share.
    constexpr std::int64_t kCachedWeights = 1U << 18U;
    constexpr std::int64_t kRowsThatHideLoading = 24;
    constexpr std::int64_t kLeastWork = 1U << 20U;
    const std::int64_t weights = n.gates * n.hidden;
    const std::int64_t threads = weights * n.rows() < kLeastWork ? 1 : call_.threads();
    const std::int64_t share = divide_up(n.batch, threads);
    if (weights <= kCachedWeights || share >= kRowsThatHideLoading) {
      call_.parallel_for(n.batch, divide_up(share, divide_up(share, kMostRows)),
                         [&](std::int64_t top, std::int64_t bottom) {
                           for (std::int64_t i = 0; i < turns * panels(); ++i)
                             step({i / panels(), top, bottom, i % panels()});
                         });
      return;
    }
    const std::int64_t strips = divide_up(n.batch, kMostRows);
    for (std::int64_t turn = 0; turn < turns; ++turn) {
      call_.parallel_for(panels() * strips, 1, [&](std::int64_t i, std::int64_t /*end*/) {
        const std::int64_t top = i % strips * kMostRows;
        step({turn, top, std::min(n.batch, top + kMostRows), i / strips});
      });
    }
  }

  /// Float32 state for all sequences, from an operand or else zeros.
  void start(float* state, const char* name) const {
    const Input given = call_.input(name);
    given ? simd::copy(given, n.batch * n.hidden, state) : simd::fill(state, n.batch * n.hidden, 0);
  }

  void finish(const float* state, const char* name) const {
    if (const Output result = call_.output(name)) simd::copy(state, n.batch * n.hidden, result);
  }

  Sizes n{};

 private:
  const Call& call_;
  const std::int64_t* lengths_;
  bool is_reversed_;
  Buffer memory_{0};
  std::vector<matrix::Right> packed_;
};

template <typename Cell>
void forward(const Call& call) {
  Layer layer(call, false);
  const Sizes n = layer.n;
  float* const projected = call.scratch();
  compute(call, matrix::Product{.left = {call.input("input"), n.features, 1},
                                .right = {call.input("weight_ih"), 1, n.features},
                                .rows = n.rows(),
                                .depth = n.features,
                                .columns = n.gates,
                                .result = projected});
  const matrix::Matrix weights{call.input("weight_hh"), 1, n.hidden};
  layer.pack(Cell::kGates, n.hidden, [&](std::int64_t gate, std::int64_t unit) {
    return weights.from(0, gate * n.hidden + unit);
  });

  // The hidden state of even turns, that of odd ones, and the cell state.
  const std::int64_t size = n.batch * n.hidden;
  const Buffer state(3 * size);
  const auto hidden_at = [&](std::int64_t turn) { return state.data() + turn % 2 * size; };
  float* const cells = state.data() + 2 * size;
  layer.start(hidden_at(0), "hx");
  layer.start(cells, "cx");
  const Input input_bias = call.input("bias_ih");
  const Input hidden_bias = call.input("bias_hh");
  const Output output = call.output("output");
  const Output workspace = call.output("workspace");
  constexpr std::int64_t kGates = Cell::kGates;
  layer.run(n.time, [&](const Piece& piece) {
    alignas(64) std::array<float, kMostRows * kGates * kPanelWidth> sums;
    layer.multiply(piece, piece.turn, hidden_at(piece.turn), n.hidden, sums.data());
    const std::int64_t unit = piece.panel * kPanelWidth;
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t line = layer.time_of(piece.turn) * n.batch + row;
      const std::int64_t place = row * n.hidden + unit;
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, layer.width_of(piece.panel), [&](auto at) {
        Lanes h = at.load(hidden_at(piece.turn) + place);
        Lanes c = at.load(cells + place);
        Blocks<Cell::kSaved> saved;
        saved.fill(0.0F);
        if (is_active) {
          saved =
              Cell::step(load_blocks<kGates>(at, projected + line * n.gates + unit, n.hidden,
                                             input_bias + unit, n.hidden),
                         load_blocks<kGates>(at, &sums[(row - piece.top) * kGates * kPanelWidth],
                                             kPanelWidth, hidden_bias + unit, n.hidden),
                         h, c);
        }
        at.store(hidden_at(piece.turn + 1) + place, h);
        if (kIsLstm<Cell>) at.store(cells + place, c);
        if (output) at.store(output + (line * n.hidden + unit), is_active ? h : 0.0F);
        if (workspace)
          store_blocks(at, workspace + (line * std::ssize(saved) * n.hidden + unit), n.hidden,
                       saved);
      });
    }
  });
  layer.finish(hidden_at(n.time), "hy");
  layer.finish(cells, "cy");
}

/// From the gradients of the gates at all times. `states` are the hidden states that those read.
void finish_backward(const Call& call, const Sizes& n, const float* input_gates,
                     const float* hidden_gates, const matrix::Matrix& states) {
  const auto product = [&](const char* name, const matrix::Matrix& left,
                           const matrix::Matrix& right, const std::array<std::int64_t, 3>& sizes) {
    if (const Output result = call.output(name))
      compute(call, matrix::Product{left, right, sizes[0], sizes[1], sizes[2], result});
  };
  product("grad_input", {input_gates, n.gates, 1}, {call.input("weight_ih"), n.features, 1},
          {n.rows(), n.gates, n.features});
  product("grad_weight_ih", {input_gates, 1, n.gates}, {call.input("input"), n.features, 1},
          {n.gates, n.rows(), n.features});
  product("grad_weight_hh", {hidden_gates, 1, n.gates}, states, {n.gates, n.rows(), n.hidden});
  const Output input_bias = call.output("grad_bias_ih");
  const Output hidden_bias = call.output("grad_bias_hh");
  if (input_bias) add_rows(call, input_gates, n.rows(), n.gates, input_bias);
  if (hidden_bias && input_bias && hidden_gates == input_gates &&
      hidden_bias.is_half == input_bias.is_half) {
    simd::copy(input_bias, n.gates, hidden_bias);
  } else if (hidden_bias) {
    add_rows(call, hidden_gates, n.rows(), n.gates, hidden_bias);
  }
}

template <typename Cell>
void backward(const Call& call) {
  Layer layer(call, true);
  const Sizes n = layer.n;
  float* const input_gates = call.scratch();
  float* const hidden_gates = input_gates + (kIsGru<Cell> ? n.rows() * n.gates : 0);
  const matrix::Matrix weights{call.input("weight_hh"), n.hidden, 1};
  layer.pack(1, n.gates,
             [&](std::int64_t /*part*/, std::int64_t unit) { return weights.from(0, unit); });

  const Buffer state(2 * n.batch * n.hidden);
  float* const hidden = state.data();
  float* const cells = hidden + n.batch * n.hidden;
  layer.start(hidden, "grad_hy");
  layer.start(cells, "grad_cy");
  const Input grad_output = call.input("grad_output");
  const Input workspace = call.input("workspace");
  constexpr std::int64_t kSaved = Cell::kSaved;
  // Each turn first adds what the turn before sends through the hidden weights, so one more
  // follows.
  layer.run(n.time + 1, [&](const Piece& piece) {
    alignas(64) std::array<float, kMostRows * kPanelWidth> sums;
    const std::int64_t before = piece.turn - 1;
    if (before >= 0)
      layer.multiply(piece, before, hidden_gates + layer.time_of(before) * n.batch * n.gates,
                     n.gates, sums.data());
    const std::int64_t unit = piece.panel * kPanelWidth;
    for (std::int64_t row = piece.top; row < piece.bottom; ++row) {
      const std::int64_t line = layer.time_of(piece.turn) * n.batch + row;
      const std::int64_t place = row * n.hidden + unit;
      const bool was_active = layer.is_active(before, row);
      const bool is_active = layer.is_active(piece.turn, row);
      for_units(0, layer.width_of(piece.panel), [&](auto at) {
        Lanes h = at.load(hidden + place);
        Lanes c = at.load(cells + place);
        if (was_active) h = h + at.load(&sums[(row - piece.top) * kPanelWidth]);
        Blocks<Cell::kGates> of_input;
        of_input.fill(0.0F);
        Blocks<Cell::kGates> of_hidden = of_input;
        if (is_active) {
          h = h + load_any(at, grad_output + (line * n.hidden + unit));
          Cell::step_back(
              load_blocks<kSaved>(at, workspace + (line * kSaved * n.hidden + unit), n.hidden), h,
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
  });
  layer.finish(hidden, "grad_hx");
  layer.finish(cells, "grad_cx");
  finish_backward(call, n, input_gates, hidden_gates,
                  {workspace + std::int64_t{Cell::kBlockOfHx} * n.hidden, kSaved * n.hidden, 1});
}

void plain_forward(const Call& call) {
  (call.flag("relu") ? forward<Plain<true>> : forward<Plain<false>>)(call);
}
void plain_backward(const Call& call) {
  (call.flag("relu") ? backward<Plain<true>> : backward<Plain<false>>)(call);
}

const Registration kLstm("lstm", {.version = 1, .plan = plan_forward<Lstm>, .run = forward<Lstm>});
const Registration kGru("gru", {.version = 1, .plan = plan_forward<Gru>, .run = forward<Gru>});
const Registration kPlain("rnn",
                          {.version = 1, .plan = plan_forward<Plain<false>>, .run = plain_forward});
const Registration kLstmBackward("lstm_backward", {.version = 1,
                                                   .plan = plan_backward<Lstm>,
                                                   .run = backward<Lstm>});
const Registration kGruBackward("gru_backward",
                                {.version = 1, .plan = plan_backward<Gru>, .run = backward<Gru>});
const Registration kPlainBackward("rnn_backward", {.version = 1,
                                                   .plan = plan_backward<Plain<false>>,
                                                   .run = plain_backward});

}  // namespace
}  // namespace wholeop::kernels::recurrent
