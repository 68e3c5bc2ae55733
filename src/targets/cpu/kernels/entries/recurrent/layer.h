// What all recurrent layers share in both passes: the loop over time, and the products around it.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <vector>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/matrix/block.h"

namespace wholeop::kernels::recurrent {

using matrix::kPanelWidth;

/// Of a piece.
inline constexpr std::int64_t kMostRows = 48;

struct Sizes {
  std::int64_t time;
  std::int64_t batch;
  std::int64_t features;
  /// The width of one gate.
  std::int64_t hidden;
  /// That of the hidden state, which is another only if it is projected.
  std::int64_t state;
  /// That of all gates together.
  std::int64_t gates;
  /// That of the workspace.
  std::int64_t saved;

  [[nodiscard]] std::int64_t rows() const { return time * batch; }
};

/// Some sequences and one panel of units, in one turn.
struct Piece {
  std::int64_t turn;
  std::int64_t top;
  std::int64_t bottom;
  std::int64_t unit;
  std::int64_t width;
};

/// A matrix that every turn multiplies by, packed once. It has `parts` blocks of `units` columns.
class Weights {
 public:
  Weights(const Threads& threads, const matrix::Matrix& source, std::int64_t depth,
          std::int64_t units, std::int64_t parts = 1);

  /// The sums of the parts lie side by side, a panel's width apart.
  void multiply(const Piece& piece, const float* left, float* sums) const;

 private:
  std::int64_t depth_;
  std::int64_t parts_;
  std::vector<matrix::Right> panels_;
  Buffer memory_;
};

/// A part of a turn. It needs all units of the one before, but only of its own sequences.
struct Stage {
  std::int64_t units;
  std::function<void(const Piece&)> step;
};

class Layer {
 public:
  Layer(const Call& call, bool is_backward);

  [[nodiscard]] std::int64_t time_of(std::int64_t turn) const {
    return is_reversed_ ? n.time - 1 - turn : turn;
  }
  [[nodiscard]] bool is_active(std::int64_t turn, std::int64_t row) const {
    return turn >= 0 && turn < n.time && (lengths_ == nullptr || time_of(turn) < lengths_[row]);
  }

  /// Gives the input's share of the gates at all times, which lies in the scratch memory.
  [[nodiscard]] const float* multiply_input() const;
  /// Those that give the hidden state's share.
  [[nodiscard]] Weights gate_weights() const;
  /// Leaves out the last rows of `left` that are not active in `turn`.
  void multiply(Piece piece, std::int64_t turn, const float* left, const Weights& weights,
                float* sums) const;

  void run(std::int64_t turns, std::initializer_list<Stage> stages) const;

  /// Float32 state for all sequences, from an operand or else zeros.
  void start(float* state, std::int64_t width, const char* name) const;
  void finish(const float* state, std::int64_t width, const char* name) const;
  /// Gives the gradients of the input, the gates' weights and the biases, from those of the gates
  /// at all times.
  void finish_backward(const float* input_gates, const float* hidden_gates,
                       std::int64_t block_of_hx) const;

  Sizes n{};

 private:
  const Call& call_;
  const std::int64_t* lengths_;
  bool is_reversed_;
};

}  // namespace wholeop::kernels::recurrent
