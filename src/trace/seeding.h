// Ties the random ops of a Capture or a Tape to two values that stand for the generator's state.
#pragma once

#include <array>
#include <cstdint>

#include "trace/value.h"

namespace wholeop::trace {

struct Seeding {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;
  /// What stands for those two. If they are null, the first draw makes stand-ins.
  std::array<ValueRef, 2> operands;

  /// The operands of a random op that takes this state. The caller holds the Lock.
  std::array<ValueRef, 2> draw(std::uint64_t given_seed, std::uint64_t given_offset);
};

}  // namespace wholeop::trace
