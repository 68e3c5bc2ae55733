// Where the points of a depthwise convolution lie while it is computed.
//
// A wide plane is copied, padded, into one grid for each phase of the stride. The narrow plane gets
// a grid of the same shape. Each tap is then a fixed shift between the two, over the whole plane.
#pragma once

#include <cstdint>
#include <vector>

#include "targets/cpu/kernels/entries/spatial/windows.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::depthwise {

/// Grids are whole multiples of this, so that their loops have no ragged end.
inline constexpr std::int64_t kStep = 4L * simd::native::kLanes;

/// `count` neighbours in a grid, and where the first lies in a plane.
struct Run {
  std::int64_t grid;
  std::int64_t plane;
  std::int64_t count;
};

struct Geometry {
  explicit Geometry(const Windows& windows);

  Windows windows;
  std::int64_t grid_size;
  std::int64_t phases;
  /// For each tap: its phase's grid, plus its shift.
  std::vector<std::int64_t> offsets;
  std::vector<Run> wide_runs;
  std::vector<Run> narrow_runs;
};

/// Zeros, with room for reading past either end.
class Grids {
 public:
  Grids(std::int64_t size, std::int64_t count) : size_(size), memory_((count + 2) * size) {
    simd::fill(memory_.data(), (count + 2) * size, 0);
  }
  [[nodiscard]] float* data() const { return memory_.data() + size_; }

 private:
  std::int64_t size_;
  Buffer memory_;
};

}  // namespace wholeop::kernels::depthwise
