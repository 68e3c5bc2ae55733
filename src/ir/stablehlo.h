// StableHLO ops as functions on values, so that a lowering reads like its formula.
//
// Elementwise ops broadcast as NumPy does and need equal element types. A plain number takes the
// element type of the value beside it. Ops that would change nothing are not emitted.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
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
/// From the elements' bytes, in row-major order.
Value dense_constant(Builder& builder, const Type& type, std::string_view bytes);
Value iota(Builder& builder, const Type& type, std::int64_t dim);

// Elementwise ops. `name` is the StableHLO name without its prefix.
Value unary(const std::string& name, Value x);
Value binary(const std::string& name, const Term& a, const Term& b);
Value compare(const std::string& direction, const Term& a, const Term& b);
Value select(Value condition, const Term& on_true, const Term& on_false);
/// Converts as PyTorch does.
Value convert(Value x, DType dtype);
/// Half types as float32, in which their arithmetic is done.
inline Value wide(Value x) { return convert(x, widened(x.dtype())); }
/// The same bits as a type of the same width.
Value bitcast(Value x, DType dtype);
Value abs(Value x);

// These three take real numbers too.
Value real(Value x);
Value imag(Value x);
Value conj(Value x);
Value complex(const Term& real, const Term& imag);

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
inline Value exp(Value x) { return unary("exponential", x); }
inline Value log(Value x) { return unary("log", x); }
inline Value expm1(Value x) { return unary("exponential_minus_one", x); }
inline Value log1p(Value x) { return unary("log_plus_one", x); }
inline Value sin(Value x) { return unary("sine", x); }
inline Value cos(Value x) { return unary("cosine", x); }
inline Value floor(Value x) { return unary("floor", x); }
inline Value ceil(Value x) { return unary("ceil", x); }
inline Value is_nan(Value x) { return not_equal(x, x); }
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
/// `length` elements from `start` along one dimension.
Value narrow(Value x, std::int64_t dim, std::int64_t start, std::int64_t length);
Value reverse(Value x, const Dims& dims);
Value pad(Value x, const Term& padding, const Dims& low, const Dims& high, const Dims& interior);
Value concatenate(const Values& parts, std::int64_t dim);
Value update_slice(Value x, Value update, const Dims& starts);
// Each start is a rank-0 int64, and is clamped so that the slice fits.
Value dynamic_slice(Value x, const Values& starts, const Shape& sizes);
Value dynamic_update_slice(Value x, Value update, const Values& starts);

/// Combines two elements of `like`'s type. With an empty name, the second wins.
Block combiner_region(Value like, const std::string& name);
/// `combiner` is "add", "multiply", "maximum", "minimum", "and" or "or".
Value reduce(const std::string& combiner, Value x, const Dims& dims, bool keep_dims = false);
inline Value sum(Value x, const Dims& dims, bool keep_dims = false) {
  return reduce("add", x, dims, keep_dims);
}
Value mean(Value x, const Dims& dims, bool keep_dims = false);
Value cumulative(const std::string& combiner, Value x, std::int64_t dim);

/// Accelerators round float32 operands to fewer bits unless this tells them otherwise.
NamedAttribute precision_config(DType operands, Precision precision);

/// Contracts `a_dim` with `b_dim`, batched over all but the last two dimensions. Half types
/// accumulate in, and give, float32. A transposed operand is folded in.
Value dot(Value a, std::int64_t a_dim, Value b, std::int64_t b_dim);

/// `x` indexed along `dims` by `indices`, which broadcast together. The result has the dimensions
/// of the indices, then the other dimensions of `x`. Indices out of range are clamped.
Value gather(Value x, const Dims& dims, const Values& indices);
/// The inverse of gather. Indices out of range are dropped. With no combiner, updates replace.
Value scatter(Value x, const Dims& dims, const Values& indices, Value updates,
              const std::string& combiner = "");

}  // namespace wholeop::ir
