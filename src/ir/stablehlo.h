// StableHLO ops as functions on values, so that a lowering reads like its formula.
//
// Elementwise ops broadcast as NumPy does and need equal element types. A plain number takes the
// element type of the value beside it. Ops that would change nothing are not emitted.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "ir/builder.h"

namespace wholeop::ir {

/// A number that is known on the host.
using Number = std::variant<bool, std::int64_t, double>;

template <typename T>
T number_as(const Number& number) {
  return std::visit([](auto x) { return static_cast<T>(x); }, number);
}

/// A value, or a number that becomes a constant.
struct Term {
  Term(Value value) : value(value) {}
  Term(double number) : number(number) {}

  std::optional<Value> value;
  double number = 0;
};

// Constants.
Value constant(Builder& builder, const Type& type, const Number& number);
/// A rank-0 constant with the element type of `like`.
Value scalar_like(Value like, const Number& number);
Value iota(Builder& builder, const Type& type, std::int64_t dim);

// Elementwise ops. `name` is the StableHLO name without its prefix.
Value unary(const std::string& name, Value x);
Value binary(const std::string& name, const Term& a, const Term& b);
Value compare(const std::string& direction, const Term& a, const Term& b);
Value select(Value condition, const Term& on_true, const Term& on_false);
/// Converts as PyTorch does.
Value convert(Value x, DType dtype);

inline Value operator+(const Term& a, const Term& b) { return binary("add", a, b); }
inline Value operator-(const Term& a, const Term& b) { return binary("subtract", a, b); }
inline Value operator*(const Term& a, const Term& b) { return binary("multiply", a, b); }
inline Value operator/(const Term& a, const Term& b) { return binary("divide", a, b); }
inline Value operator&(const Term& a, const Term& b) { return binary("and", a, b); }
inline Value operator|(const Term& a, const Term& b) { return binary("or", a, b); }
inline Value operator^(const Term& a, const Term& b) { return binary("xor", a, b); }
inline Value operator>>(const Term& a, const Term& b) {
  return binary("shift_right_logical", a, b);
}
inline Value operator<(const Term& a, const Term& b) { return compare("LT", a, b); }
inline Value operator<=(const Term& a, const Term& b) { return compare("LE", a, b); }
inline Value operator>(const Term& a, const Term& b) { return compare("GT", a, b); }
inline Value operator>=(const Term& a, const Term& b) { return compare("GE", a, b); }
inline Value equal(const Term& a, const Term& b) { return compare("EQ", a, b); }
inline Value not_equal(const Term& a, const Term& b) { return compare("NE", a, b); }
inline Value maximum(const Term& a, const Term& b) { return binary("maximum", a, b); }
inline Value minimum(const Term& a, const Term& b) { return binary("minimum", a, b); }
inline Value power(const Term& a, const Term& b) { return binary("power", a, b); }
inline Value operator-(Value x) { return unary("negate", x); }
inline Value operator~(Value x) { return unary("not", x); }
inline Value abs(Value x) { return unary("abs", x); }
inline Value exp(Value x) { return unary("exponential", x); }
inline Value log(Value x) { return unary("log", x); }
inline Value sqrt(Value x) { return unary("sqrt", x); }
inline Value rsqrt(Value x) { return unary("rsqrt", x); }
inline Value tanh(Value x) { return unary("tanh", x); }
inline Value logistic(Value x) { return unary("logistic", x); }

// Shapes. Dimensions are not negative here.
/// `first, first + 1, ..., end - 1`
Dims dims_between(std::int64_t first, std::int64_t end);
/// The dimensions below `rank` that are not in `dims`.
Dims other_dims(std::int64_t rank, const Dims& dims);
/// `values[dims[0]], values[dims[1]], ...`
Shape pick(const Shape& values, const Dims& dims);
Dims inverse(const Dims& permutation);
Shape broadcast_shapes(const Shape& a, const Shape& b);

Value broadcast_in_dim(Value x, const Shape& shape, const Dims& dims);
Value broadcast_to(Value x, const Shape& shape);
Value reshape(Value x, const Shape& shape);
Value transpose(Value x, const Dims& permutation);
Value slice(Value x, const Dims& starts, const Dims& limits, const Dims& steps);
Value pad(Value x, const Term& padding, const Dims& low, const Dims& high, const Dims& interior);
Value concatenate(const Values& parts, std::int64_t dim);
Value update_slice(Value x, Value update, const Dims& starts);

/// `combiner` is "add", "maximum", "minimum", "and" or "or".
Value reduce(const std::string& combiner, Value x, const Dims& dims, bool keep_dims = false);
inline Value sum(Value x, const Dims& dims, bool keep_dims = false) {
  return reduce("add", x, dims, keep_dims);
}
Value mean(Value x, const Dims& dims, bool keep_dims = false);
Value cumulative_sum(Value x, std::int64_t dim);

/// Contracts `a_dim` with `b_dim`, batched over all but the last two dimensions. Half types
/// accumulate in, and give, float32. A transposed operand is folded in.
Value dot(Value a, std::int64_t a_dim, Value b, std::int64_t b_dim);

/// `x` indexed along `dims` by `indices`, which broadcast together. The result has the dimensions
/// of the indices, then the other dimensions of `x`. Indices out of range are clamped.
Value gather(Value x, const Dims& dims, const Values& indices);
/// The inverse of gather. Indices out of range are dropped.
Value scatter(Value x, const Dims& dims, const Values& indices, Value updates, bool accumulate);

}  // namespace wholeop::ir
