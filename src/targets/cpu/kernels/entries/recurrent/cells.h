// One step of each kind of recurrent cell, and its gradient, on a vector of hidden units.
#pragma once

#include <array>
#include <type_traits>

#include "targets/cpu/kernels/simd/loops.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::recurrent {

/// One register is enough, since a cell's gates are independent of one another.
using Lanes = simd::Vector<1>;
template <std::size_t kCount>
using Blocks = std::array<Lanes, kCount>;

inline Lanes sigmoid(const Lanes& x) { return 1.0F / (1.0F + exp(0.0F - x)); }

// From the functions' results.
inline Lanes sigmoid_slope(const Lanes& y) { return (1.0F - y) * y; }
inline Lanes tanh_slope(const Lanes& y) { return 1.0F - y * y; }

/// `h` and `c` are the state, or its gradient, and are updated. The gradient of `h` lacks what
/// comes through the hidden gates. `step` gives the blocks of a layer's workspace.
struct Lstm {
  static constexpr std::size_t kGates = 4;
  static constexpr std::size_t kSaved = 6;
  static constexpr std::size_t kBlockOfHx = 5;

  static Blocks<kSaved> step(const Blocks<kGates>& input, const Blocks<kGates>& hidden, Lanes& h,
                             Lanes& c) {
    const Blocks<kSaved> saved{sigmoid(input[0] + hidden[0]),
                               sigmoid(input[1] + hidden[1]),
                               tanh(input[2] + hidden[2]),
                               sigmoid(input[3] + hidden[3]),
                               c,
                               h};
    c = cy_of(saved);
    h = saved[3] * tanh(c);
    return saved;
  }

  static Lanes cy_of(const Blocks<kSaved>& saved) {
    return saved[1] * saved[4] + saved[0] * saved[2];
  }

  static Blocks<kGates> gates_gradient(const Blocks<kSaved>& saved, const Lanes& cy, const Lanes& h,
                                       Lanes& c) {
    const auto& [in, forget, cell, out, cx, hx] = saved;
    const Lanes squashed = tanh(cy);
    const Lanes total = h * out * tanh_slope(squashed) + c;
    c = total * forget;
    return {total * cell * sigmoid_slope(in), total * cx * sigmoid_slope(forget),
            total * in * tanh_slope(cell), h * squashed * sigmoid_slope(out)};
  }

  static void step_back(const Blocks<kSaved>& saved, Lanes& h, Lanes& c, Blocks<kGates>& input,
                        Blocks<kGates>& hidden) {
    hidden = input = gates_gradient(saved, cy_of(saved), h, c);
    h = 0.0F;
  }
};

struct Gru {
  static constexpr std::size_t kGates = 3;
  static constexpr std::size_t kSaved = 5;
  static constexpr std::size_t kBlockOfHx = 3;

  static Blocks<kSaved> step(const Blocks<kGates>& input, const Blocks<kGates>& hidden, Lanes& h,
                             Lanes& /*c*/) {
    const Lanes reset = sigmoid(input[0] + hidden[0]);
    const Lanes update = sigmoid(input[1] + hidden[1]);
    const Blocks<kSaved> saved{reset, update, tanh(input[2] + reset * hidden[2]), h, hidden[2]};
    h = (h - saved[2]) * update + saved[2];
    return saved;
  }

  static void step_back(const Blocks<kSaved>& saved, Lanes& h, Lanes& /*c*/, Blocks<kGates>& input,
                        Blocks<kGates>& hidden) {
    const auto& [reset, update, fresh, hx, last] = saved;
    const Lanes of_fresh = h * (1.0F - update) * tanh_slope(fresh);
    input = {of_fresh * last * sigmoid_slope(reset), h * (hx - fresh) * sigmoid_slope(update),
             of_fresh};
    hidden = {input[0], input[1], of_fresh * reset};
    h = h * update;
  }
};

template <bool kIsRelu>
struct Plain {
  static constexpr std::size_t kGates = 1;
  static constexpr std::size_t kSaved = 2;
  static constexpr std::size_t kBlockOfHx = 1;

  static Blocks<kSaved> step(const Blocks<kGates>& input, const Blocks<kGates>& hidden, Lanes& h,
                             Lanes& /*c*/) {
    const Lanes sum = input[0] + hidden[0];
    const Blocks<kSaved> saved{kIsRelu ? larger(0.0F, sum) : tanh(sum), h};
    h = saved[0];
    return saved;
  }

  static void step_back(const Blocks<kSaved>& saved, Lanes& h, Lanes& /*c*/, Blocks<kGates>& input,
                        Blocks<kGates>& hidden) {
    const auto if_on = [](auto hy, auto gradient) { return hy <= 0 ? decltype(hy){} : gradient; };
    hidden = input = {kIsRelu ? Lanes::map(if_on, saved[0], h) : h * tanh_slope(saved[0])};
    h = 0.0F;
  }
};

template <typename Cell>
constexpr bool kIsLstm = std::is_same_v<Cell, Lstm>;
template <typename Cell>
constexpr bool kIsGru = std::is_same_v<Cell, Gru>;

/// Covers the units from `begin` to `end`.
[[gnu::flatten]] void for_units(std::int64_t begin, std::int64_t end, const auto& body) {
  for (; begin + simd::native::kLanes <= end; begin += simd::native::kLanes)
    body(simd::Full<1>{begin});
  if (begin < end) body(simd::Partial{begin, static_cast<int>(end - begin)});
}

/// Zero for an array that is absent.
Lanes load_any(const auto& at, Input array) { return array ? at.load(array) : 0.0F; }

/// Blocks that are `width` apart, plus a bias whose blocks are `bias_width` apart.
template <std::size_t kCount>
Blocks<kCount> load_blocks(const auto& at, Input row, std::int64_t width, Input bias = {},
                           std::int64_t bias_width = 0) {
  Blocks<kCount> blocks;
#pragma GCC unroll 6
  for (std::int64_t i = 0; i < std::int64_t{kCount}; ++i) {
    blocks[i] = at.load(row + i * width);
    if (bias) blocks[i] = blocks[i] + at.load(bias + i * bias_width);
  }
  return blocks;
}

/// The first `count`.
template <std::size_t kCount>
void store_blocks(const auto& at, Output row, std::int64_t width, const Blocks<kCount>& blocks,
                  std::int64_t count = kCount) {
#pragma GCC unroll 6
  for (std::int64_t i = 0; i < count; ++i) at.store(row + i * width, blocks[i]);
}

}  // namespace wholeop::kernels::recurrent
