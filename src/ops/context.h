// What the body of a catalogue entry sees: its arguments, by their schema names.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/stablehlo.h"
#include "ops/call.h"

namespace wholeop::ops {

using ir::Dims;
using ir::DType;
using ir::Shape;
using ir::Value;
using ir::Values;

/// `dim` counted from the front.
constexpr std::int64_t wrap_dim(std::int64_t dim, std::int64_t rank) {
  return dim < 0 ? dim + rank : dim;
}

class Context {
 public:
  /// `constants` holds the values of the scalar operands that are fixed, by operand index.
  Context(ir::Builder& builder, const Call& call, Values operands,
          std::map<std::size_t, ir::Number> constants = {});

  /// A tensor or scalar argument in the type to compute in: the first result's, with half types
  /// widened to float32.
  Value tensor(std::string_view name);
  /// A tensor or scalar argument in the promoted type of all operands, as comparisons need.
  Value promoted(std::string_view name);
  /// An operand in its own type.
  Value raw(std::string_view name);
  /// The same, or a Value with no builder if the call lacks it.
  Value optional(std::string_view name) { return has(name) ? raw(name) : Value(); }
  /// The tensors of a list in their own types, by position. Absent ones are left out.
  std::map<std::int64_t, Value> list(std::string_view name);
  /// All operands in their own types. This counts as reading every argument.
  const Values& all_operands();
  /// The value of a scalar operand, if it is fixed in this program.
  std::optional<double> fixed(std::string_view name);

  [[nodiscard]] bool is_scalar(std::string_view name) const {
    return call_.operands[call_.index_of(name)].is_scalar;
  }
  [[nodiscard]] bool has(std::string_view name) const;
  /// Whether the call wants this one of the entry's `result_names`.
  [[nodiscard]] bool gives(std::string_view result_name) const;
  const ir::Attribute& attribute(std::string_view name);
  std::int64_t integer(std::string_view name) { return attribute(name).as<std::int64_t>(); }
  double number(std::string_view name) { return attribute(name).number(); }
  bool flag(std::string_view name) { return attribute(name).as<bool>(); }
  Dims integers(std::string_view name) { return attribute(name).integers(); }
  const std::string& text(std::string_view name) { return attribute(name).as<std::string>(); }
  /// The sorted dimensions of `x` that a `dim` argument names: all if it is absent or an empty
  /// list, and none if `x` has none.
  Dims dims(std::string_view name, Value x);
  /// Says that these arguments do not affect the values, beyond the result types.
  void ignore(std::initializer_list<std::string_view> names);

  [[nodiscard]] const ir::Type& result() const { return call_.result(); }
  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] ir::Builder& builder() const { return builder_; }
  /// A constant in the type to compute in.
  [[nodiscard]] Value constant(const ir::Number& number, const Shape& shape = {}) const;

  /// Runs the entry's body. Throws if that leaves an argument unread.
  Values lower();

 private:
  ir::Builder& builder_;
  const Call& call_;
  Values operands_;
  std::map<std::size_t, ir::Number> constants_;
  std::set<std::string, std::less<>> read_;
};

}  // namespace wholeop::ops
