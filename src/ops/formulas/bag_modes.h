// ATen's codes for the `mode` of an embedding bag.
#pragma once

#include <cstdint>

namespace wholeop::ops::bag_modes {

inline constexpr std::int64_t kSum = 0;
inline constexpr std::int64_t kMean = 1;
inline constexpr std::int64_t kMax = 2;

}  // namespace wholeop::ops::bag_modes
