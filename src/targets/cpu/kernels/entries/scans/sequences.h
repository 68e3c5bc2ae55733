// What the kernels that run along a sequence share.
#pragma once

#include <algorithm>
#include <string>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels::scans {

/// A tensor of (batch, token, ...) whose last stride is 1.
struct Sequence {
  Sequence(const Call& call, const std::string& name) : data(call.input(name)) {
    if (data) strides = call.integers(name + "_strides");
  }

  [[nodiscard]] Input at(std::int64_t batch, std::int64_t token, std::int64_t head = 0) const {
    return data + (batch * strides[0] + token * strides[1] + head * strides[2]);
  }

  Input data;
  std::span<const std::int64_t> strides;
};

inline void plan_sequence(Plan& plan, const char* name, const ir::Shape& shape) {
  plan.strided_floats(name, shape, [](const ir::Dims& strides) { return strides.back() == 1; });
}

/// The most columns that a cursor covers. They are one task, where columns are independent.
inline constexpr std::int64_t kWidestCursor = std::int64_t{4} * simd::native::kLanes;

/// The backward pass keeps the state at the start of each stretch of this many tokens, and computes
/// the others again.
inline constexpr std::int64_t kStretch = 16;

}  // namespace wholeop::kernels::scans
