// Large blocks that later, slightly larger tensors can reuse.
//
// A small object that lives long, such as the plan of a new shape, often lands beside a large
// block. The freed block can then never grow, and an aligned allocation does not even fit its own
// hole. So as shapes changed, each step would take new pages and leave the old ones unused.
#pragma once

#include <cstddef>

namespace wholeop::interpreter {

/// A block is at most this many times as large as was asked for.
constexpr double kMostRounding = 1.125;

/// The size to ask malloc for. Large sizes are rounded up, to one of eight in each doubling.
std::size_t block_size(std::size_t bytes);

/// From now on, every large CPU tensor gets such a block. The batches that a user makes leave the
/// same holes.
void round_all_tensors();

/// While one lives, ATen's large tensors on this thread get such blocks too. Other allocations go
/// to the allocator that PyTorch had.
class RoundingScope {
 public:
  RoundingScope();
  RoundingScope(const RoundingScope&) = delete;
  RoundingScope(RoundingScope&&) = delete;
  RoundingScope& operator=(const RoundingScope&) = delete;
  RoundingScope& operator=(RoundingScope&&) = delete;
  ~RoundingScope();
};

}  // namespace wholeop::interpreter
