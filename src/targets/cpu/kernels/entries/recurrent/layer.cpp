#include "targets/cpu/kernels/entries/recurrent/layer.h"

#include <algorithm>
#include <array>

#include "targets/cpu/kernels/entries/sums.h"
#include "targets/cpu/kernels/matrix/product.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::recurrent {

using matrix::Unit;

Weights::Weights(const Threads& threads, const matrix::Matrix& source, std::int64_t depth,
                 std::int64_t units, std::int64_t parts)
    : depth_(depth),
      parts_(parts),
      panels_(divide_up(units, kPanelWidth) * parts),
      memory_(std::ssize(panels_) * right_size(Unit::Float32, depth, kPanelWidth)) {
  const std::int64_t size = right_size(Unit::Float32, depth, kPanelWidth);
  threads.parallel_for(std::ssize(panels_), grain_for(size), [&](auto begin, auto end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t unit = i / parts * kPanelWidth;
      panels_[i] = as_right(Unit::Float32, source.from(0, i % parts * units + unit), depth,
                            std::min(kPanelWidth, units - unit), memory_.data() + i * size);
    }
  });
}

void Weights::multiply(const Piece& piece, const float* left, float* sums) const {
  const matrix::Left rows{Unit::Float32, left + piece.top * depth_, depth_,
                          piece.bottom - piece.top, depth_};
  for (std::int64_t part = 0; part < parts_; ++part) {
    matrix::multiply(rows, panels_[piece.unit / kPanelWidth * parts_ + part], piece.width,
                     {sums + part * kPanelWidth, parts_ * kPanelWidth});
  }
}

Layer::Layer(const Call& call, bool is_backward)
    : call_(call),
      lengths_(call.operand<std::int64_t>("lengths")),
      is_reversed_(call.flag("reverse") != is_backward) {
  const auto sizes = call.integers("sizes");
  n = {sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6]};
}

const float* Layer::multiply_input() const {
  compute(call_, matrix::Product{.left = {call_.input("input"), n.features, 1},
                                 .right = {call_.input("weight_ih"), 1, n.features},
                                 .rows = n.rows(),
                                 .depth = n.features,
                                 .columns = n.gates,
                                 .result = call_.scratch()});
  return call_.scratch();
}

Weights Layer::gate_weights() const {
  return {call_, {call_.input("weight_hh"), 1, n.state}, n.state, n.hidden, n.gates / n.hidden};
}

void Layer::multiply(Piece piece, std::int64_t turn, const float* left, const Weights& weights,
                     float* sums) const {
  while (piece.bottom > piece.top && !is_active(turn, piece.bottom - 1)) --piece.bottom;
  if (piece.bottom > piece.top) weights.multiply(piece, left, sums);
}

void Layer::run(std::int64_t turns, std::initializer_list<Stage> stages) const {
  // Up to here the weights stay in a core's own cache, and a turn is too short to share.
  constexpr std::int64_t kCachedWeights = 1U << 18U;
  constexpr std::int64_t kRowsThatHideLoading = 24;
  constexpr std::int64_t kLeastWork = 1U << 20U;
  const std::int64_t weights = n.gates * n.state;
  const std::int64_t threads = weights * n.rows() < kLeastWork ? 1 : call_.threads();
  const std::int64_t share = divide_up(n.batch, threads);
  const auto take = [](const Stage& stage, std::int64_t turn, std::int64_t top, std::int64_t bottom,
                       std::int64_t unit) {
    stage.step({turn, top, bottom, unit, std::min(kPanelWidth, stage.units - unit)});
  };
  if (weights <= kCachedWeights || share >= kRowsThatHideLoading) {
    const std::int64_t rows = divide_up(share, divide_up(share, kMostRows));
    call_.parallel_for(n.batch, rows, [&](std::int64_t top, std::int64_t bottom) {
      for (std::int64_t turn = 0; turn < turns; ++turn) {
        for (const Stage& stage : stages) {
          for (std::int64_t unit = 0; unit < stage.units; unit += kPanelWidth)
            take(stage, turn, top, bottom, unit);
        }
      }
    });
    return;
  }
  const std::int64_t strips = divide_up(n.batch, kMostRows);
  for (std::int64_t turn = 0; turn < turns; ++turn) {
    for (const Stage& stage : stages) {
      const std::int64_t count = divide_up(stage.units, kPanelWidth) * strips;
      call_.parallel_for(count, 1, [&](std::int64_t i, std::int64_t /*end*/) {
        const std::int64_t top = i % strips * kMostRows;
        take(stage, turn, top, std::min(n.batch, top + kMostRows), i / strips * kPanelWidth);
      });
    }
  }
}

void Layer::start(float* state, std::int64_t width, const char* name) const {
  const Input given = call_.input(name);
  given ? simd::copy(given, n.batch * width, state) : simd::fill(state, n.batch * width, 0);
}

void Layer::finish(const float* state, std::int64_t width, const char* name) const {
  if (const Output result = call_.output(name)) simd::copy(state, n.batch * width, result);
}

void Layer::finish_backward(const float* input_gates, const float* hidden_gates,
                            std::int64_t block_of_hx) const {
  const auto product = [&](const char* name, const matrix::Matrix& left,
                           const matrix::Matrix& right, const std::array<std::int64_t, 3>& sizes) {
    if (const Output result = call_.output(name))
      compute(call_, matrix::Product{left, right, sizes[0], sizes[1], sizes[2], result});
  };
  product("grad_input", {input_gates, n.gates, 1}, {call_.input("weight_ih"), n.features, 1},
          {n.rows(), n.gates, n.features});
  product("grad_weight_ih", {input_gates, 1, n.gates}, {call_.input("input"), n.features, 1},
          {n.gates, n.rows(), n.features});
  product("grad_weight_hh", {hidden_gates, 1, n.gates},
          {call_.input("workspace") + block_of_hx * n.hidden, n.saved, 1},
          {n.gates, n.rows(), n.state});
  const Output input_bias = call_.output("grad_bias_ih");
  const Output hidden_bias = call_.output("grad_bias_hh");
  if (input_bias) add_rows(call_, input_gates, n.rows(), n.gates, input_bias);
  if (hidden_bias && input_bias && hidden_gates == input_gates &&
      hidden_bias.is_half == input_bias.is_half) {
    simd::copy(input_bias, n.gates, hidden_bias);
  } else if (hidden_bias) {
    add_rows(call_, hidden_gates, n.rows(), n.gates, hidden_bias);
  }
}

}  // namespace wholeop::kernels::recurrent
