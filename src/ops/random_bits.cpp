#include "ops/random_bits.h"

#include <cmath>

namespace wholeop::ops {
namespace {

Value times(Value x, std::uint64_t factor) {
  return x * scalar_like(x, static_cast<std::int64_t>(factor));
}

// The finaliser of SplitMix64.
Value mix64(Value x) {
  x = times(x ^ (x >> 30), 0xBF58476D1CE4E5B9);
  x = times(x ^ (x >> 27), 0x94D049BB133111EB);
  return x ^ (x >> 31);
}

// The finaliser of MurmurHash3.
Value mix32(Value x) {
  x = times(x ^ (x >> 16), 0x85EBCA6B);
  x = times(x ^ (x >> 13), 0xC2B2AE35);
  return x ^ (x >> 16);
}

}  // namespace

Value random_bits(Context& op, const Shape& shape) {
  const Value seed = convert(op.raw("seed"), DType::U64);
  const Value offset = convert(op.raw("offset"), DType::U64);
  const Value key = mix64(mix64(seed) + times(offset + 1, 0x9E3779B97F4A7C15));
  const Value index =
      reshape(iota(op.builder(), {DType::U32, {ir::element_count(shape)}}, 0), shape);
  // With one round, the streams of two keys would be the same numbers in another order.
  return mix32(mix32(index ^ convert(key, DType::U32)) + convert(key >> 32, DType::U32));
}

Value random_mask(Context& op, const Shape& shape, double chance) {
  const Value bits = random_bits(op, shape);
  if (chance >= 1) return constant(op.builder(), {DType::Bool, shape}, true);
  return bits < std::floor(std::ldexp(chance, 32));
}

Value dropout_factor(const Context& op, Value keep, double p) {
  return select(keep, op.constant(p < 1 ? 1 / (1 - p) : 0), 0);
}

}  // namespace wholeop::ops
