#include "compiler/foreign/narrowing.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "compiler/foreign/word_pairs.h"
#include "compiler/lower/clean_up.h"
#include "compiler/lower/decompose.h"
#include "ir/parser.h"

namespace wholeop::compiler {
namespace {

using ir::DType;
using ir::Op;
using ir::Value;
using ir::ValueId;
using ir::Values;

/// From `dense<...> : type`, as MLIR prints it. A splat has one.
std::vector<std::uint64_t> elements_in(std::string_view text) {
  text = text.substr(0, text.rfind(" : "));
  text.remove_prefix(std::min(text.find('<'), text.size()));
  std::vector<std::uint64_t> elements;
  if (text.starts_with("<\"0x")) {
    for (size_t at = 4; at + 16 < text.size(); at += 16) {
      std::uint64_t bytes = 0;
      std::from_chars(&text[at], &text[at + 16], bytes, 16);
      elements.push_back(__builtin_bswap64(bytes));
    }
    return elements;
  }
  for (size_t at = 0; (at = text.find_first_of("0123456789", at)) != std::string_view::npos;) {
    const bool is_negative = text[at - 1] == '-';
    std::uint64_t size = 0;
    at = std::from_chars(&text[at], text.data() + text.size(), size).ptr - text.data();
    elements.push_back(is_negative ? -size : size);
  }
  return elements;
}

class Narrower {
 public:
  explicit Narrower(ir::Function& function) : function_(function), wide_(function.types) {
    for (ir::Type& type : function.types) {
      if (type.dtype == DType::I64) type.dtype = DType::I32;
      if (type.dtype != DType::U64) continue;
      type.dtype = DType::U32;
      type.shape.push_back(2);
    }
    for (const auto& [value, text] : function.foreign_types) {
      if (text.find("i64") != std::string::npos)
        throw ir::BadModule("the type " + text + " cannot do without 64-bit integers");
    }
  }

  void run(ir::Block& block) {
    for (Op& op : std::exchange(block.ops, {})) {
      for (ir::Block& region : op.regions) run(region);
      const std::string_view name = std::string_view(op.name).substr(op.name.find('.') + 1);
      if (!has(op, DType::U64) || op.composite || passes_pairs_on(name)) {
        if (has(op, DType::I64)) narrow(op, name);
        block.ops.push_back(std::move(op));
        continue;
      }
      const auto body = [&](ir::Builder& builder, const Values& operands) {
        return Values{on_pairs(builder, op, name, operands)};
      };
      for (Op& each : spell_out(body, op, function_)) block.ops.push_back(std::move(each));
    }
  }

 private:
  static bool passes_pairs_on(std::string_view name) {
    constexpr std::array kNames{"while", "if", "case", "call", "optimization_barrier",
                                "and",   "or", "xor",  "not",  "reshape"};
    return std::ranges::count(kNames, name) > 0;
  }

  [[nodiscard]] bool has(const Op& op, DType dtype) const {
    const auto is_of = [&](ValueId value) { return wide_[value].dtype == dtype; };
    return std::ranges::any_of(op.operands, is_of) || std::ranges::any_of(op.results, is_of);
  }

  [[noreturn]] void refuse(const Op& op, const std::string& what) const {
    throw ir::BadModule("it cannot do without 64-bit integers: " + what + " in @" + function_.name +
                        " needs them" +
                        (op.location.starts_with("loc(\"") ? ", at " + op.location : ""));
  }

  void narrow(Op& op, std::string_view name) const {
    if (name == "bitcast_convert") refuse(op, "a reinterpretation of bits");
    if (name != "constant") return;
    using Wide = std::numeric_limits<std::int64_t>;
    using Narrow = std::numeric_limits<std::int32_t>;
    ir::Attribute& value =
        std::ranges::find(op.attributes, "value", &ir::NamedAttribute::name)->value;
    if (!to_string(value).starts_with("dense<")) refuse(op, "a constant that is not dense");
    std::vector<std::int32_t> numbers;
    for (const std::uint64_t bits : elements_in(to_string(value))) {
      // The ends of the range stand for "none", or start a search for the least or the most.
      const auto number = static_cast<std::int64_t>(bits);
      if (!std::in_range<std::int32_t>(number) && number != Wide::min() && number != Wide::max())
        refuse(op, "the constant " + std::to_string(number));
      numbers.push_back(static_cast<std::int32_t>(
          std::clamp<std::int64_t>(number, Narrow::min(), Narrow::max())));
    }
    const ir::Type& type = function_.types[op.results[0]];
    if (numbers.size() <= 1) {
      value = ir::Verbatim{"dense<" + (numbers.empty() ? "" : std::to_string(numbers[0])) +
                           "> : " + to_string(type)};
      return;
    }
    ir::Module scratch;
    ir::Builder builder(scratch);
    dense_constant(builder, type,
                   {reinterpret_cast<const char*>(numbers.data()), 4 * numbers.size()});
    value = scratch.main.body.ops.at(0).attributes.at(0).value;
  }

  Value on_pairs(ir::Builder& builder, const Op& op, std::string_view name, const Values& given) {
    const ir::Type& result = function_.types[op.results.at(0)];
    const auto constant_at = [&](size_t place) {
      const auto found = constants_.find(op.operands.at(place));
      return found != constants_.end() ? std::optional(found->second) : std::nullopt;
    };
    if (name == "constant") {
      const auto elements = elements_in(to_string(get(op.attributes, "value")));
      if (elements.size() != 1) refuse(op, "a table of ui64");
      constants_[op.results[0]] = elements[0];
      return broadcast_to(word_pairs::constant(builder, elements[0]), result.shape);
    }
    if (name == "broadcast_in_dim") {
      if (const auto number = constant_at(0)) constants_[op.results[0]] = *number;
      ir::Dims dims = get(op.attributes, "broadcast_dimensions").as<ir::DenseArray>().values;
      dims.push_back(result.rank() - 1);
      return broadcast_in_dim(given[0], result.shape, dims);
    }
    const DType from = op.operands.empty() ? DType::F32 : wide_[op.operands[0]].dtype;
    const DType to = wide_[op.results[0]].dtype;
    if ((name == "convert" || name == "bitcast_convert") && from != to) {
      const bool keeps_width = name == "convert" || (from == DType::I64 || to == DType::I64);
      if (keeps_width && to == DType::U64 && is_integer(from))
        return word_pairs::from_integer(given[0]);
      if (keeps_width && from == DType::U64 && (is_integer(to) || is_float(to)))
        return word_pairs::converted(given[0], result.dtype);
    }
    if (name == "add") return word_pairs::add(given[0], given[1]);
    if (name == "multiply") return word_pairs::multiply(given[0], given[1]);
    const auto number = op.operands.size() == 2 ? constant_at(1) : std::nullopt;
    if (number && *number < 64 && (name == "shift_left" || name == "shift_right_logical")) {
      const auto bits = static_cast<int>(*number);
      return word_pairs::shifted(given[0], name == "shift_left" ? bits : -bits);
    }
    if (number && *number > 0 && *number <= 1ULL << 31U && name == "remainder")
      return word_pairs::remainder(given[0], static_cast<std::uint32_t>(*number));
    refuse(op, "a " + std::string(name) + " of ui64");
  }

  ir::Function& function_;
  /// The types as they were.
  const std::vector<ir::Type> wide_;
  std::map<ValueId, std::uint64_t> constants_;
};

}  // namespace

void narrow_integers(ParsedModule& parsed) {
  for (ir::Function* function : parsed.module.functions()) {
    const size_t values = function->types.size();
    Narrower(*function).run(function->body);
    if (function->types.size() == values) continue;
    remove_dead_ops(*function, [](const Op& op) {
      return op.name == "stablehlo.constant" || op.name == "stablehlo.broadcast_in_dim";
    });
  }
}

}  // namespace wholeop::compiler
