#include "ops/formulas/random_bits.h"

#include <cmath>
#include <numbers>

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

Value folded(Value x) { return x ^ (x >> 16); }

// The finaliser of MurmurHash3, after its first step.
Value mix_folded(Value x) {
  x = times(x, 0x85EBCA6B);
  return folded(times(x ^ (x >> 13), 0xC2B2AE35));
}

/// With one round, the streams of two keys would be the same numbers in another order.
Value both_rounds(Value key, Value first_step) {
  const Value once = mix_folded(first_step);
  return mix_folded(folded(once + convert(key >> 32, DType::U32)));
}

/// IREE loses the shape of an int64 that is converted, though not of one that is reinterpreted.
Value as_unsigned(Value x) {
  return x.dtype() == DType::I64 ? bitcast(x, DType::U64) : convert(x, DType::U64);
}

}  // namespace

Value random_key(Context& op) { return split_key(as_unsigned(op.raw("seed")), op.raw("offset")); }

Value split_key(Value key, Value number) {
  return mix64(mix64(key) + times(as_unsigned(number) + 1, 0x9E3779B97F4A7C15));
}

Value random_bits(Value key, const Shape& shape) {
  return random_bits_at(
      key, reshape(iota(*key.builder, {DType::U32, {ir::element_count(shape)}}, 0), shape));
}

Value random_bits_at(Value key, Value index) {
  return both_rounds(key, folded(index ^ convert(key, DType::U32)));
}

Value random_bits_after(Value key, Value first, Value steps) {
  return both_rounds(key, folded(first ^ convert(key, DType::U32)) ^ steps);
}

Value random_words(Value key, const Shape& shape) {
  const auto half = [&](std::int64_t number) {
    return convert(random_bits(split_key(key, number), shape), DType::U64);
  };
  return binary("shift_left", half(0), 32) | half(1);
}

Value open_uniform(Value key, const ir::Type& type) {
  if (type.dtype == DType::F64) {
    return (convert(random_words(key, type.shape) >> 12, DType::F64) + 0.5) * 0x1p-52;
  }
  return minimum((convert(random_bits(key, type.shape), DType::F32) + 0.5) * 0x1p-32, 1 - 0x1p-24);
}

Value standard_normal(Value key, const ir::Type& type) {
  const Value radius = sqrt(-2 * log(open_uniform(split_key(key, 0), type)));
  return radius * cos(2 * std::numbers::pi * open_uniform(split_key(key, 1), type));
}

Value has_chance(Value bits, double chance) {
  if (chance >= 1) return constant(*bits.builder, {DType::Bool, bits.shape()}, true);
  return bits < std::floor(std::ldexp(chance, 32));
}

Value dropout_factor(Value keep, double p, DType dtype) {
  return select(keep, constant(*keep.builder, {dtype, {}}, p < 1 ? 1 / (1 - p) : 0), 0);
}

}  // namespace wholeop::ops
