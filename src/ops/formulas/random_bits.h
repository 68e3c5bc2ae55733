// The counter-based generator. It uses plain integer ops, so any backend gives the same bits.
#pragma once

#include "ops/context.h"

namespace wholeop::ops {

/// The counter has 32 bits.
inline constexpr std::int64_t kMostRandomElements = 0x1'0000'0000;

/// A rank-0 ui64 that names a stream of numbers, from the op's `seed` and `offset`.
Value random_key(Context& op);

/// The key of an unrelated stream for each rank-0 integer `number`.
Value split_key(Value key, Value number);
inline Value split_key(Value key, std::int64_t number) {
  return split_key(key, scalar_like(key, number));
}

/// A ui32 for each element, from the key and the element's row-major index.
Value random_bits(Value key, const Shape& shape);
inline Value random_bits(Context& op, const Shape& shape) {
  return random_bits(random_key(op), shape);
}
/// The same for the elements with these ui32 indices.
Value random_bits_at(Value key, Value index);
/// The same, with less work, for the indices `first + steps`. Each `first` is a multiple of a power
/// of two, up to 2^16, that all `steps` are below.
Value random_bits_after(Value key, Value first, Value steps);
/// A ui64 for each element.
Value random_words(Value key, const Shape& shape);

// These two give float32 or float64.
/// Between 0 and 1, and never either, so its logarithm is finite and not 0.
Value open_uniform(Value key, const ir::Type& type);
Value standard_normal(Value key, const ir::Type& type);

/// Whether the counter has a number for each element of the result.
inline bool fits_one_stream(const Call& call) {
  return call.result().elements() <= kMostRandomElements;
}

/// True with probability `chance`.
Value has_chance(Value bits, double chance);
inline Value random_mask(Context& op, const Shape& shape, double chance) {
  return has_chance(random_bits(op, shape), chance);
}

/// What dropout multiplies by: 1 / (1 - p) where `keep` holds, and 0 elsewhere.
Value dropout_factor(Value keep, double p, DType dtype);

}  // namespace wholeop::ops
