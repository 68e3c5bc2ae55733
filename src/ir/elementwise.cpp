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

void require_order(bool is_needed, Value x) {
  if (is_needed && is_complex(x.dtype())) throw std::logic_error("complex numbers have no order");
}

}  // namespace

Value constant(Builder& builder, const Type& type, const Number& number) {
  const DType written = real_type(widened(type.dtype));
  const Type scalar{written, {}};
  const Verbatim value{"dense<" + literal(written, number) + "> : " + to_string(scalar)};
  return broadcast_to(convert(builder.emit("constant", {}, scalar, {{"value", value}}), type.dtype),
                      type.shape);
}

Value scalar_like(Value like, const Number& number) {
  return constant(*like.builder, {like.dtype(), {}}, number);
}

Value dense_constant(Builder& builder, const Type& type, std::string_view bytes) {
  if (bytes.empty()) return constant(builder, type, false);
  // MLIR packs bools into bits.
  if (type.dtype == DType::Bool) {
    return convert(dense_constant(builder, {DType::U8, type.shape}, bytes), DType::Bool);
  }
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string text = "dense<\"0x";
  for (const unsigned char byte : bytes) text += {kDigits[byte / 16], kDigits[byte % 16]};
  return builder.emit("constant", {}, type,
                      {{"value", Verbatim{text + "\"> : " + to_string(type)}}});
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
  require_order(name == "maximum" || name == "minimum", x);
  return x.builder->emit(name, {x, y}, x.type());
}

Value compare(const std::string& direction, const Term& a, const Term& b) {
  const auto [x, y] = align("compare", a, b);
  require_order(direction != "EQ" && direction != "NE", x);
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
  if (is_complex(from) && !is_complex(dtype)) return convert(real(x), dtype);
  if (is_complex(dtype) && !is_complex(from)) return complex(convert(x, real_type(dtype)), 0);
  // XLA turns a product with a converted bool into a select, which loses NaN * 0.
  if (from == DType::Bool && is_float(dtype)) {
    return select(x, constant(*x.builder, {dtype, {}}, 1.0), 0);
  }
  if (is_half(dtype)) x = convert(x, DType::F32);
  // StableHLO saturates where PyTorch wraps.
  if (is_float(from) && is_integer(dtype) && byte_width(dtype) < 4) x = convert(x, DType::I64);
  return x.builder->emit("convert", {x}, {dtype, x.shape()});
}

Value bitcast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : x.builder->emit("bitcast_convert", {x}, {dtype, x.shape()});
}

Value abs(Value x) {
  if (is_unsigned(x.dtype()) || x.dtype() == DType::Bool) return x;
  return x.builder->emit("abs", {x}, {real_type(x.dtype()), x.shape()});
}

Value real(Value x) {
  if (!is_complex(x.dtype())) return x;
  return x.builder->emit("real", {x}, {real_type(x.dtype()), x.shape()});
}

Value imag(Value x) {
  if (!is_complex(x.dtype())) return constant(*x.builder, x.type(), false);
  return x.builder->emit("imag", {x}, {real_type(x.dtype()), x.shape()});
}

Value conj(Value x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

Value complex(const Term& real, const Term& imag) {
  const auto [x, y] = align("complex", real, imag);
  if (x.dtype() != DType::F32 && x.dtype() != DType::F64) {
    throw std::logic_error("no complex type has parts of " + to_string(x.type()));
  }
  return x.builder->emit("complex", {x, y},
                         {x.dtype() == DType::F32 ? DType::C64 : DType::C128, x.shape()});
}

}  // namespace wholeop::ir
