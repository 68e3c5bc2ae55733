// Element types and static tensor types.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace wholeop::ir {

enum class DType : std::uint8_t {
  Bool,
  I8,
  I16,
  I32,
  I64,
  U8,
  U16,
  U32,
  U64,
  F16,
  BF16,
  F32,
  F64,
  C64,
  C128,
};

/// The MLIR spelling, such as "f32" or "ui8".
std::string_view name(DType dtype);
std::optional<DType> dtype_named(std::string_view text);

inline std::int64_t byte_width(DType dtype) {
  // In the order of DType.
  static constexpr std::array<std::uint8_t, 15> kWidths{1, 1, 2, 4, 8, 1, 2, 4,
                                                        8, 2, 2, 4, 8, 8, 16};
  return kWidths[static_cast<std::size_t>(dtype)];
}

constexpr bool is_float(DType dtype) { return dtype >= DType::F16 && dtype <= DType::F64; }
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_complex(DType dtype) { return dtype >= DType::C64; }
constexpr bool is_unsigned(DType dtype) { return dtype >= DType::U8 && dtype <= DType::U64; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::I8 && dtype <= DType::U64; }

/// The type that arithmetic on `dtype` is carried out in.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

/// The type of a complex number's parts. Other types are their own.
constexpr DType real_type(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == DType::C64 ? DType::F32 : DType::F64;
}

using Shape = std::vector<std::int64_t>;
using Dims = std::vector<std::int64_t>;

inline std::int64_t element_count(const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

Dims row_major_strides(const Shape& shape);

struct Type {
  DType dtype = DType::F32;
  Shape shape;

  [[nodiscard]] std::int64_t rank() const { return static_cast<std::int64_t>(shape.size()); }
  [[nodiscard]] std::int64_t elements() const { return element_count(shape); }
  bool operator==(const Type& other) const {
    // With a predicate, this does not call memcmp for its few numbers.
    return dtype == other.dtype &&  // NOLINTNEXTLINE(modernize-use-ranges)
           std::equal(shape.begin(), shape.end(), other.shape.begin(), other.shape.end(),
                      [](auto a, auto b) { return a == b; });
  }
};

/// The MLIR spelling, such as "tensor<2x3xf32>".
std::string to_string(const Type& type);

}  // namespace wholeop::ir
