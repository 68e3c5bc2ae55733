// PyTorch's names for our element types.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <cstddef>

#include "ir/types.h"

namespace wholeop::eager {

/// In the order of ir::DType.
inline constexpr std::array kScalarTypes{
    c10::kBool,     c10::kChar,   c10::kShort,  c10::kInt,          c10::kLong,
    c10::kByte,     c10::kUInt16, c10::kUInt32, c10::kUInt64,       c10::kHalf,
    c10::kBFloat16, c10::kFloat,  c10::kDouble, c10::kComplexFloat, c10::kComplexDouble};

constexpr c10::ScalarType scalar_type_of(ir::DType dtype) {
  return kScalarTypes.at(static_cast<std::size_t>(dtype));
}

}  // namespace wholeop::eager
