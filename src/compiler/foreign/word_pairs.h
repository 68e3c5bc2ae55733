// Arithmetic on ui64 with ui32 alone. A last dimension of 2 holds the low and the high word.
#pragma once

#include <cstdint>

#include "ir/stablehlo.h"

namespace wholeop::compiler::word_pairs {

ir::Value constant(ir::Builder& builder, std::uint64_t number);
/// From an integer of up to 32 bits, with its sign.
ir::Value from_integer(ir::Value x);
/// To a float, or to the low bits as an integer.
ir::Value converted(ir::Value x, ir::DType dtype);

ir::Value add(ir::Value a, ir::Value b);
ir::Value multiply(ir::Value a, ir::Value b);
/// To the left, or for negative `bits` to the right, by less than 64.
ir::Value shifted(ir::Value x, int bits);
/// The divisor is at most 2^31.
ir::Value remainder(ir::Value x, std::uint32_t divisor);

}  // namespace wholeop::compiler::word_pairs
