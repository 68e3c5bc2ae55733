#include "compiler/foreign/word_pairs.h"

#include <algorithm>
#include <bit>

namespace wholeop::compiler::word_pairs {
namespace {

using ir::DType;
using ir::Value;

struct Words {
  Value low;
  Value high;
};

/// Each keeps the last dimension, with a size of 1.
Words split(Value x) { return {narrow(x, x.rank() - 1, 0, 1), narrow(x, x.rank() - 1, 1, 1)}; }

Value joined(Value low, Value high) { return ir::concatenate({low, high}, low.rank() - 1); }

Value zeros_like(Value word) { return ir::constant(*word.builder, word.type(), false); }

/// Backends differ on a shift by the whole width or more.
Value moved(Value word, int bits) {
  if (bits == 0) return word;
  if (std::abs(bits) >= 32) return zeros_like(word);
  return bits > 0 ? binary("shift_left", word, bits) : word >> -bits;
}

/// The high word of the product of two words.
Value carried(Value a, Value b) {
  const Value low = (a & 0xFFFF) * (b & 0xFFFF);
  const Value first = (a >> 16) * (b & 0xFFFF) + (low >> 16);
  const Value second = (a & 0xFFFF) * (b >> 16) + (first & 0xFFFF);
  return (a >> 16) * (b >> 16) + (first >> 16) + (second >> 16);
}

}  // namespace

Value constant(ir::Builder& builder, std::uint64_t number) {
  return dense_constant(builder, {DType::U32, {2}},
                        {reinterpret_cast<const char*>(&number), sizeof(number)});
}

Value from_integer(Value x) {
  ir::Shape shape = x.shape();
  shape.push_back(1);
  if (is_unsigned(x.dtype())) {
    const Value low = reshape(convert(x, DType::U32), shape);
    return joined(low, zeros_like(low));
  }
  const Value low = reshape(bitcast(convert(x, DType::I32), DType::U32), shape);
  return joined(low, 0 - (low >> 31));
}

Value converted(Value x, DType dtype) {
  const auto [low, high] = split(x);
  const ir::Shape shape = ir::pick(x.shape(), ir::dims_between(0, x.rank() - 1));
  if (dtype == DType::I32) return reshape(bitcast(low, dtype), shape);
  if (!is_float(dtype)) return reshape(convert(low, dtype), shape);
  const Value sum = convert(high, widened(dtype)) * 0x1p32 + convert(low, widened(dtype));
  return reshape(convert(sum, dtype), shape);
}

Value add(Value a, Value b) {
  const Words x = split(a);
  const Words y = split(b);
  const Value low = x.low + y.low;
  return joined(low, x.high + y.high + convert(low < x.low, DType::U32));
}

Value multiply(Value a, Value b) {
  const Words x = split(a);
  const Words y = split(b);
  return joined(x.low * y.low, carried(x.low, y.low) + x.low * y.high + x.high * y.low);
}

Value shifted(Value x, int bits) {
  const auto [low, high] = split(x);
  if (bits >= 0) return joined(moved(low, bits), moved(high, bits) | moved(low, bits - 32));
  return joined(moved(low, bits) | moved(high, bits + 32), moved(high, bits));
}

Value remainder(Value x, std::uint32_t divisor) {
  auto [low, rest] = split(x);
  const auto reduced = [&](Value word) { return binary("remainder", word, divisor); };
  // Long division, with as many bits at a time as a word has room for beside the rest.
  const int room = std::min(31, std::countl_zero(divisor - 1));
  rest = reduced(rest);
  for (int left = 32; left > 0; left -= room) {
    const int bits = std::min(room, left);
    rest = reduced(moved(rest, bits) | moved(low, bits - 32));
    low = moved(low, bits);
  }
  return joined(rest, zeros_like(rest));
}

}  // namespace wholeop::compiler::word_pairs
