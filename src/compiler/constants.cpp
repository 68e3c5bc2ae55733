#include "compiler/constants.h"

#include <bit>
#include <charconv>
#include <cstdint>
#include <string>

namespace wholeop::compiler {
namespace {

using ir::DType;

/// From all of the text.
template <typename T, typename... Base>
std::optional<T> read(std::string_view text, Base... base) {
  T number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base...);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

template <typename Float, typename Bits>
std::optional<ir::Number> float_in(std::string_view text) {
  if (!text.starts_with("0x")) {
    const auto number = read<Float>(text);
    return number ? std::optional<ir::Number>(double{*number}) : std::nullopt;
  }
  const auto bits = read<Bits>(text.substr(2), 16);
  return bits ? std::optional<ir::Number>(double{std::bit_cast<Float>(*bits)}) : std::nullopt;
}

/// We write a negative integer as the unsigned one with its bits.
std::optional<ir::Number> integer_in(std::string_view text, DType dtype) {
  if (text.starts_with('-')) return read<std::int64_t>(text);
  const auto bits = read<std::uint64_t>(text);
  if (!bits) return std::nullopt;
  const std::uint64_t sign = 1ULL << static_cast<std::uint64_t>(8 * byte_width(dtype) - 1);
  return static_cast<std::int64_t>(is_unsigned(dtype) ? *bits : (*bits ^ sign) - sign);
}

}  // namespace

std::optional<ir::Number> scalar_in(const ir::Function& function, const ir::Op& op) {
  constexpr std::string_view kOpening = "dense<";
  if (op.name != "stablehlo.constant" || function.has_foreign_types(op)) return std::nullopt;
  const ir::Type& type = function.types[op.results.at(0)];
  if (type.rank() > 0) return std::nullopt;
  const std::string whole = to_string(get(op.attributes, "value"));
  if (!whole.starts_with(kOpening)) return std::nullopt;
  const std::string_view text =
      std::string_view(whole).substr(0, whole.find('>')).substr(kOpening.size());
  if (type.dtype == DType::Bool) return text == "true";
  if (type.dtype == DType::F32) return float_in<float, std::uint32_t>(text);
  if (type.dtype == DType::F64) return float_in<double, std::uint64_t>(text);
  if (!is_integer(type.dtype) || type.dtype == DType::U64) return std::nullopt;
  return integer_in(text, type.dtype);
}

}  // namespace wholeop::compiler
