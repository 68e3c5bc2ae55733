// Constants and elementwise StableHLO ops.
#include <bit>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "ir/stablehlo.h"

namespace wholeop::ir {
namespace {

std::string literal(DType dtype, const Number& number) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  if (dtype == DType::Bool) {
    text << (number_as<double>(number) != 0 ? "true" : "false");
  } else if (dtype == DType::F32) {
    const auto value = number_as<float>(number);
    text << "0x" << std::hex << std::bit_cast<std::uint32_t>(value);
  } else if (dtype == DType::F64) {
    text << "0x" << std::hex << std::bit_cast<std::uint64_t>(number_as<double>(number));
  } else {
    // MLIR takes a bit pattern of the type's width, so integers wrap.
    const auto spare = static_cast<std::uint64_t>(64 - 8 * byte_width(dtype));
    const auto bits = static_cast<std::uint64_t>(number_as<std::int64_t>(number));
    text << ((bits << spare) >> spare);
  }
  return text.str();
}

/// Both terms as values of one type.
std::pair<Value, Value> align(const std::string& name, const Term& a, const Term& b) {
  const std::optional<Value> typed = a.value ? a.value : b.value;
  if (!typed) throw std::logic_error(name + " needs a value on one side");
  const Value x = a.value ? *a.value : scalar_like(*typed, a.number);
  const Value y = b.value ? *b.value : scalar_like(*typed, b.number);
  if (x.dtype() != y.dtype()) {
    throw std::logic_error(name + " of " + to_string(x.type()) + " and " + to_string(y.type()));
  }
  const Shape shape = broadcast_shapes(x.shape(), y.shape());
  return {broadcast_to(x, shape), broadcast_to(y, shape)};
}

}  // namespace

Value constant(Builder& builder, const Type& type, const Number& number) {
  DType written = widened(type.dtype);
  if (is_complex(written)) written = written == DType::C64 ? DType::F32 : DType::F64;
  const Type scalar{written, {}};
  const Verbatim value{"dense<" + literal(written, number) + "> : " + to_string(scalar)};
  return broadcast_to(convert(builder.emit("constant", {}, scalar, {{"value", value}}), type.dtype),
                      type.shape);
}

Value scalar_like(Value like, const Number& number) {
  return constant(*like.builder, {like.dtype(), {}}, number);
}

Value iota(Builder& builder, const Type& type, std::int64_t dim) {
  return builder.emit("iota", {}, type, {{"iota_dimension", dim}});
}

Value unary(const std::string& name, Value x) { return x.builder->emit(name, {x}, x.type()); }

Value binary(const std::string& name, const Term& a, const Term& b) {
  const auto [x, y] = align(name, a, b);
  if (x.dtype() == DType::Bool) {
    if (name == "add" || name == "maximum") return x | y;
    if (name == "multiply" || name == "minimum") return x & y;
  }
  return x.builder->emit(name, {x, y}, x.type());
}

Value compare(const std::string& direction, const Term& a, const Term& b) {
  const auto [x, y] = align("compare", a, b);
  const Verbatim attribute{"#stablehlo<comparison_direction " + direction + '>'};
  return x.builder->emit("compare", {x, y}, {DType::Bool, x.shape()},
                         {{"comparison_direction", attribute}});
}

Value select(Value condition, const Term& on_true, const Term& on_false) {
  const auto [x, y] = align("select", on_true, on_false);
  const Shape shape = broadcast_shapes(condition.shape(), x.shape());
  return x.builder->emit(
      "select", {broadcast_to(condition, shape), broadcast_to(x, shape), broadcast_to(y, shape)},
      {x.dtype(), shape});
}

Value convert(Value x, DType dtype) {
  const DType from = x.dtype();
  if (from == dtype) return x;
  if (dtype == DType::Bool) return not_equal(x, 0);
  // XLA turns a product with a converted bool into a select, which loses NaN * 0.
  if (from == DType::Bool && is_float(dtype)) {
    return select(x, constant(*x.builder, {dtype, {}}, 1.0), 0);
  }
  if (is_half(dtype)) x = convert(x, DType::F32);
  // StableHLO saturates where PyTorch wraps.
  if (is_float(from) && is_integer(dtype) && byte_width(dtype) < 4) x = convert(x, DType::I64);
  return x.builder->emit("convert", {x}, {dtype, x.shape()});
}

}  // namespace wholeop::ir
