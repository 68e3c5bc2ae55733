#include "ir/types.h"

#include <array>

namespace wholeop::ir {
namespace {

// In the order of DType.
constexpr std::array<std::string_view, 15> kNames{
    "i1",   "i8",  "i16",  "i32", "i64", "ui8",          "ui16",        "ui32",
    "ui64", "f16", "bf16", "f32", "f64", "complex<f32>", "complex<f64>"};

}  // namespace

std::string_view name(DType dtype) { return kNames.at(static_cast<size_t>(dtype)); }

std::optional<DType> dtype_named(std::string_view text) {
  for (int i = 0; i <= static_cast<int>(DType::C128); ++i) {
    if (const auto dtype = static_cast<DType>(i); name(dtype) == text) return dtype;
  }
  return std::nullopt;
}

Dims row_major_strides(const Shape& shape) {
  Dims strides(shape.size(), 1);
  for (size_t dim = shape.size(); dim-- > 1;) strides[dim - 1] = strides[dim] * shape[dim];
  return strides;
}

std::string to_string(const Type& type) {
  std::string text = "tensor<";
  for (const std::int64_t size : type.shape) text += std::to_string(size) + 'x';
  return text.append(name(type.dtype)) + '>';
}

}  // namespace wholeop::ir
