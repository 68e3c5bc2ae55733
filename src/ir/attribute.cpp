#include "ir/attribute.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <stdexcept>

namespace wholeop::ir {
namespace {

std::string hexadecimal(std::uint64_t bits, size_t digits) {
  std::array<char, 16> buffer{};
  char* end = std::to_chars(buffer.data(), buffer.data() + buffer.size(), bits, 16).ptr;
  const std::string text(buffer.data(), end);
  return std::string(digits - text.size(), '0') + text;
}

struct Printer {
  std::string operator()(bool value) const { return value ? "true" : "false"; }
  std::string operator()(std::int64_t value) const { return std::to_string(value) + " : i64"; }
  // The bit pattern is exact, and is MLIR's only spelling of infinities and NaN.
  std::string operator()(double value) const {
    return "0x" + hexadecimal(std::bit_cast<std::uint64_t>(value), 16) + " : f64";
  }
  std::string operator()(const std::string& value) const { return quote(value); }
  std::string operator()(DType value) const { return std::string(name(value)); }
  std::string operator()(const Verbatim& value) const { return value.text; }

  std::string operator()(const DenseArray& array) const {
    return array.values.empty() ? "array<i64>" : "array<i64: " + join(array.values) + '>';
  }

  std::string operator()(const List& values) const {
    std::string text = "[";
    for (const Attribute& value : values) {
      if (text.size() > 1) text += ", ";
      text += to_string(value);
    }
    return text + ']';
  }

  std::string operator()(const Attributes& entries) const {
    std::vector<std::string> lines;
    lines.reserve(entries.size());
    for (const auto& [key, value] : entries) lines.push_back(quote(key) + " = " + to_string(value));
    std::ranges::sort(lines);
    std::string text = "{";
    for (const std::string& line : lines) {
      if (text.size() > 1) text += ", ";
      text += line;
    }
    return text + '}';
  }
};

}  // namespace

double Attribute::number() const {
  if (const auto* value = as_if<bool>()) return *value ? 1 : 0;
  if (const auto* value = as_if<std::int64_t>()) return static_cast<double>(*value);
  return as<double>();
}

std::vector<std::int64_t> Attribute::integers() const {
  std::vector<std::int64_t> values;
  values.reserve(as<List>().size());
  for (const Attribute& element : as<List>()) values.push_back(element.as<std::int64_t>());
  return values;
}

const Attribute* find(const Attributes& attributes, std::string_view name) {
  const auto found = std::ranges::find(attributes, name, &NamedAttribute::name);
  return found == attributes.end() ? nullptr : &found->value;
}

const Attribute& get(const Attributes& attributes, std::string_view name) {
  if (const Attribute* attribute = find(attributes, name)) return *attribute;
  throw std::logic_error("there is no attribute named " + quote(name));
}

std::string join(const std::vector<std::int64_t>& values) {
  std::string text;
  for (const std::int64_t value : values) {
    if (!text.empty()) text += ", ";
    text += std::to_string(value);
  }
  return text;
}

std::string to_string(const Attribute& attribute) {
  return std::visit(Printer{}, static_cast<const Attribute::variant&>(attribute));
}

std::string quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if (byte < ' ' || byte > '~' || letter == '"' || letter == '\\') {
      quoted += '\\' + hexadecimal(byte, 2);
    } else {
      quoted += letter;
    }
  }
  return quoted + '"';
}

}  // namespace wholeop::ir
