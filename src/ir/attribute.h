// Compile-time values attached to ops.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "ir/types.h"

namespace wholeop::ir {

struct Attribute;
struct NamedAttribute;

using List = std::vector<Attribute>;
using Attributes = std::vector<NamedAttribute>;

/// MLIR attribute syntax that is printed as it stands. Text from a user is in it only as MLIR has
/// printed it.
struct Verbatim {
  std::string text;
};

/// `array<i64: 1, 2>`
struct DenseArray {
  std::vector<std::int64_t> values;
};

/// Integers print as i64 and floats as f64. Strings are escaped, so they may hold anything.
struct Attribute : std::variant<bool, std::int64_t, double, std::string, DType, List, Attributes,
                                DenseArray, Verbatim> {
  using variant::variant;

  template <typename T>
  [[nodiscard]] const T& as() const {
    return std::get<T>(*this);
  }
  template <typename T>
  [[nodiscard]] const T* as_if() const {
    return std::get_if<T>(this);
  }

  /// The value of a bool, an integer or a float.
  [[nodiscard]] double number() const;
  /// The elements of a list of integers.
  [[nodiscard]] std::vector<std::int64_t> integers() const;
};

struct NamedAttribute {
  std::string name;
  Attribute value;
};

/// Null if there is no attribute of that name.
const Attribute* find(const Attributes& attributes, std::string_view name);
/// Throws if there is no attribute of that name.
const Attribute& get(const Attributes& attributes, std::string_view name);

inline Attribute dense_array(std::vector<std::int64_t> values) {
  return DenseArray{std::move(values)};
}
/// Python's None, as MLIR's `none` type. A portable artifact cannot hold a unit attribute.
inline Attribute none() { return Verbatim{"none"}; }
/// `1, 2`
std::string join(const std::vector<std::int64_t>& values);

/// MLIR syntax. Dictionaries are sorted by name.
std::string to_string(const Attribute& attribute);
std::string quote(std::string_view text);

}  // namespace wholeop::ir
