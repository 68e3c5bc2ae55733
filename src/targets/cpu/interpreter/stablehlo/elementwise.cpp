// Constants and elementwise ops, with StableHLO's meaning where ATen's differs.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/where.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <utility>

#include "targets/cpu/interpreter/stablehlo/routine.h"

namespace wholeop::interpreter::stablehlo {
namespace {

using ir::DType;
using Formula = std::function<Tensor(const Tensors&)>;
using Unary = Tensor (Tensor::*)() const;
using Binary = Tensor (Tensor::*)(const Tensor&) const;

/// The Builder writes a scalar as its bits or as a truth value, and an array as its bytes.
Tensor constant(const Site& site) {
  std::string_view text = site.text("value");
  require(text.starts_with("dense<"));
  text = text.substr(0, text.find('>')).substr(text.find('<') + 1);
  const auto number = [](std::string_view digits, int base) {
    std::uint64_t bits = 0;
    const char* const last = std::to_address(digits.end());
    const auto [next, error] = std::from_chars(std::to_address(digits.begin()), last, bits, base);
    require(error == std::errc() && next == last);
    return bits;
  };
  Tensor tensor = allocate(site.result());
  auto* const bytes = static_cast<std::uint8_t*>(tensor.mutable_data_ptr());
  if (text.starts_with("\"0x")) {
    require(text.size() == 4 + 2 * tensor.nbytes());
    for (size_t i = 0; i < tensor.nbytes(); ++i) bytes[i] = number(text.substr(3 + 2 * i, 2), 16);
    return tensor;
  }
  require(tensor.dim() == 0);
  std::uint64_t bits = text == "true" ? 1 : 0;
  if (text != "true" && text != "false")
    bits = text.starts_with("0x") ? number(text.substr(2), 16) : number(text, 10);
  std::memcpy(bytes, &bits, tensor.nbytes());
  return tensor;
}

at::ScalarType true_type(DType dtype) {
  if (!is_held_signed(dtype)) return held_as(dtype);
  if (dtype == DType::U16) return at::kUInt16;
  return dtype == DType::U32 ? at::kUInt32 : at::kUInt64;
}

Formula conversion(DType from, DType to) {
  const auto cast = [from, to](const Tensor& x) {
    const Tensor result = (is_held_signed(from) ? x.view(true_type(from)) : x).to(true_type(to));
    return is_held_signed(to) ? result.view(held_as(to)) : result;
  };
  if (!is_float(from) || !is_integer(to)) return [cast](const Tensors& x) { return cast(x[0]); };
  // It saturates, and NaN gives 0.
  const auto bits = static_cast<unsigned>(8 * byte_width(to)) - (is_unsigned(to) ? 0U : 1U);
  const double end = std::ldexp(1.0, static_cast<int>(bits));
  const double lowest = is_unsigned(to) ? 0 : -end;
  const std::int64_t highest =
      is_held_signed(to) ? -1 : static_cast<std::int64_t>((std::uint64_t{1} << bits) - 1);
  return [=](const Tensors& operands) {
    const Tensor x = is_half(from) ? operands[0].to(at::kFloat) : operands[0];
    const Tensor is_over = x.ge(end);
    const Tensor inside = x.clamp_min(lowest).masked_fill(is_over.logical_or(x.isnan()), 0);
    return cast(inside).masked_fill(is_over, highest);
  };
}

Formula comparison(const Site& site) {
  static const std::map<std::string_view, Binary> directions{
      {"EQ", &Tensor::eq}, {"NE", &Tensor::ne}, {"LT", &Tensor::lt},
      {"LE", &Tensor::le}, {"GT", &Tensor::gt}, {"GE", &Tensor::ge}};
  require(site.op->attributes.size() == 1);
  const std::string_view text = site.text("comparison_direction");
  const Binary compare = directions.at(text.substr(text.size() - 3, 2));
  return [compare, dtype = site.operand().dtype](const Tensors& x) {
    return (ordered(x[0], dtype).*compare)(ordered(x[1], dtype));
  };
}

/// ATen has none. Random integers are such remainders.
Formula unsigned_division(bool is_remainder, DType dtype) {
  return [is_remainder, dtype](const Tensors& x) {
    const auto wide = [&](const Tensor& each) {
      return each.new_empty(at::infer_size_dimvector(x[0].sizes(), x[1].sizes()), at::kUInt64)
          .copy_(each.view(true_type(dtype)));
    };
    const Tensor dividends = wide(x[0]);
    const Tensor divisors = wide(x[1]);
    auto* const first = static_cast<std::uint64_t*>(dividends.mutable_data_ptr());
    std::transform(first, first + dividends.numel(),
                   static_cast<const std::uint64_t*>(divisors.const_data_ptr()), first,
                   [is_remainder](std::uint64_t a, std::uint64_t b) {
                     if (b == 0) return is_remainder ? a : ~b;
                     return is_remainder ? a % b : a / b;
                   });
    return dividends.to(true_type(dtype)).view(held_as(dtype));
  };
}

/// ATen raises for a divisor of 0, and the CPU traps on the lowest number over -1.
Formula integer_division(bool is_remainder, DType dtype) {
  if (is_held_signed(dtype)) return unsigned_division(is_remainder, dtype);
  return [is_remainder, dtype](const Tensors& x) {
    const Tensor is_zero = x[1].eq(0);
    const Tensor negates = is_unsigned(dtype) ? is_zero : x[1].eq(-1);
    const Tensor divisor = x[1].masked_fill(is_zero.logical_or(negates), 1);
    if (is_remainder) return at::where(is_zero, x[0], x[0].fmod(divisor));
    const Tensor quotient = at::where(negates, x[0].neg(), x[0].div(divisor, "trunc"));
    return at::where(is_zero, is_zero.to(x[0].scalar_type()).neg(), quotient);
  };
}

/// ATen's vector code gives NaN where the quotient overflows.
Tensor float_remainder(const Tensors& x) {
  Tensor rest = x[0].fmod(x[1]);
  if (!rest.isnan().any().item<bool>()) return rest;
  const auto wide = [&](const Tensor& each) {
    return rest.new_empty(rest.sizes(), at::kDouble).copy_(each);
  };
  const Tensor dividends = wide(x[0]);
  const Tensor divisors = wide(x[1]);
  auto* const first = dividends.data_ptr<double>();
  std::transform(first, first + rest.numel(), divisors.const_data_ptr<double>(), first,
                 [](double a, double b) { return std::fmod(a, b); });
  return rest.copy_(dividends);
}

Tensor shift_right_logical(const Tensors& x) {
  const std::int64_t width = 8 * x[0].element_size();
  const Tensor& count = x[1];
  const Tensor ones = count.bitwise_or(count.bitwise_not());
  const Tensor kept = ones.bitwise_left_shift(count.neg().add(width))
                          .bitwise_not()
                          .masked_fill(count.lt(0).logical_or(count.ge(width)), 0);
  return x[0].bitwise_right_shift(count).bitwise_and(kept);
}

Formula formula_for(const Site& site) {
  static const std::map<std::string_view, Unary> unaries{
      {"abs", &Tensor::abs},          {"ceil", &Tensor::ceil},
      {"cosine", &Tensor::cos},       {"exponential", &Tensor::exp},
      {"floor", &Tensor::floor},      {"exponential_minus_one", &Tensor::expm1},
      {"log", &Tensor::log},          {"log_plus_one", &Tensor::log1p},
      {"logistic", &Tensor::sigmoid}, {"negate", &Tensor::neg},
      {"not", &Tensor::bitwise_not},  {"round_nearest_even", &Tensor::round},
      {"rsqrt", &Tensor::rsqrt},      {"sine", &Tensor::sin},
      {"sqrt", &Tensor::sqrt},        {"tan", &Tensor::tan},
      {"tanh", &Tensor::tanh}};
  static const std::map<std::string_view, Binary> binaries{
      {"and", &Tensor::bitwise_and},
      {"atan2", &Tensor::atan2},
      {"divide", &Tensor::div},
      {"maximum", &Tensor::maximum},
      {"minimum", &Tensor::minimum},
      {"multiply", &Tensor::mul},
      {"or", &Tensor::bitwise_or},
      {"power", &Tensor::pow},
      {"shift_left", &Tensor::bitwise_left_shift},
      {"shift_right_arithmetic", &Tensor::bitwise_right_shift},
      {"xor", &Tensor::bitwise_xor}};
  const std::string_view name = site.name;
  const DType dtype = site.result().dtype;
  if (name == "add") return [](const Tensors& x) { return x[0].add(x[1]); };
  if (name == "subtract") return [](const Tensors& x) { return x[0].sub(x[1]); };
  if (name == "select") return [](const Tensors& x) { return at::where(x[0], x[1], x[2]); };
  if (name == "compare") return comparison(site);
  if (name == "convert") return conversion(site.operand().dtype, dtype);
  if (name == "shift_right_logical") return shift_right_logical;
  if (name == "bitcast_convert" && site.operand().shape == site.result().shape)
    return [dtype](const Tensors& x) { return x[0].view(held_as(dtype)); };
  if ((name == "divide" || name == "remainder") && is_integer(dtype))
    return integer_division(name == "remainder", dtype);
  if (name == "remainder") return float_remainder;
  if (const auto found = unaries.find(name); found != unaries.end())
    return [apply = found->second](const Tensors& x) { return (x[0].*apply)(); };
  const auto found = binaries.find(name);
  if (found == binaries.end()) return {};
  require(name != "power" || !is_held_signed(dtype));
  const Binary apply = found->second;
  if (name != "maximum" && name != "minimum")
    return [apply](const Tensors& x) { return (x[0].*apply)(x[1]); };
  return [apply, dtype](const Tensors& x) {
    return ordered((ordered(x[0], dtype).*apply)(ordered(x[1], dtype)), dtype);
  };
}

/// Leaves one element in each dimension that is broadcast.
void drop_repeats(Tensor& x) {
  at::DimVector sizes(x.sizes());
  for (std::int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.stride(dim) == 0 && sizes[dim] > 1) sizes[dim] = 1;
  }
  if (x.sizes() != at::IntArrayRef(sizes)) x = x.as_strided(sizes, x.strides());
}

}  // namespace

Step elementwise_step(const Site& site) {
  if (site.name == "constant")
    return [value = constant(site)](const Tensors&) -> Tensors { return {value}; };
  Formula formula = formula_for(site);
  if (!formula) return {};
  return [formula = std::move(formula)](Tensors operands) -> Tensors {
    at::DimVector shape;
    for (Tensor& operand : operands) {
      shape = at::infer_size_dimvector(shape, operand.sizes());
      drop_repeats(operand);
    }
    const Tensor result = formula(operands);
    return {result.sizes() == at::IntArrayRef(shape) ? result : result.expand(shape)};
  };
}

}  // namespace wholeop::interpreter::stablehlo
