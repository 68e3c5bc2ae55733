// Depthwise convolutions of small planes, whose lines would not fill a register. Planes are taken
// in stacks instead, one in each lane, so that a point of a grid is a register.
#pragma once

#include <cstdint>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/entries/spatial/depthwise_grids.h"

namespace wholeop::kernels::depthwise {

/// For one narrow channel in each group.
class Stacks {
 public:
  Stacks(const Call& call, const Geometry& geometry, std::int64_t batch, std::int64_t groups)
      : call_(call), g_(geometry), groups_(groups), planes_(batch * groups) {}

  /// Whether there are enough planes, and a stack of them stays in the cache.
  [[nodiscard]] bool are_worthwhile() const;

  void to_narrow(Input wide, Input weight, Input bias, Output narrow) const;
  void to_wide(Input narrow, Input weight, Input bias, Output wide) const;
  void to_weight(Input wide, Input narrow, Output weight) const;

 private:
  class Stack;

  /// Calls `body(stack, end)`, which moves the stack on until it reaches that plane.
  void for_stacks(const auto& body) const;

  const Call& call_;
  const Geometry& g_;
  std::int64_t groups_;
  std::int64_t planes_;
};

}  // namespace wholeop::kernels::depthwise
