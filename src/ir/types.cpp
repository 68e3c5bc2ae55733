#include "ir/types.h"

#include <array>
#include <functional>
#include <numeric>

namespace wholeop::ir {
namespace {

struct Description {
  std::string_view name;
  std::int64_t bytes;
};

// In the order of DType.
constexpr std::array<Description, 15> kDescriptions{{
    {"i1", 1},
    {"i8", 1},
    {"i16", 2},
    {"i32", 4},
    {"i64", 8},
    {"ui8", 1},
    {"ui16", 2},
    {"ui32", 4},
    {"ui64", 8},
    {"f16", 2},
    {"bf16", 2},
    {"f32", 4},
    {"f64", 8},
    {"complex<f32>", 8},
    {"complex<f64>", 16},
}};

}  // namespace

std::string_view name(DType dtype) { return kDescriptions.at(static_cast<size_t>(dtype)).name; }

std::optional<DType> dtype_named(std::string_view text) {
  for (int i = 0; i <= static_cast<int>(DType::C128); ++i) {
    if (const auto dtype = static_cast<DType>(i); name(dtype) == text) return dtype;
  }
  return std::nullopt;
}

std::int64_t byte_width(DType dtype) { return kDescriptions.at(static_cast<size_t>(dtype)).bytes; }

std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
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
