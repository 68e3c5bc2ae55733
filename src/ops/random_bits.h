// The counter-based generator. It uses plain integer ops, so any backend gives the same bits.
#pragma once

#include "ops/context.h"

namespace wholeop::ops {

/// The counter has 32 bits.
inline constexpr std::int64_t kMostRandomElements = 0x1'0000'0000;

/// A ui32 for each element, from the op's `seed` and `offset` and the element's row-major index.
Value random_bits(Context& op, const Shape& shape);

/// True with probability `chance`.
Value random_mask(Context& op, const Shape& shape, double chance);

/// What dropout multiplies by: 1 / (1 - p) where `keep` holds, and 0 elsewhere.
Value dropout_factor(const Context& op, Value keep, double p);

}  // namespace wholeop::ops
