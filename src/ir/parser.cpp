#include "ir/parser.h"

#include <algorithm>
#include <charconv>
#include <iterator>
#include <string>
#include <unordered_map>
#include <utility>

#include "ir/scanner.h"
#include "ir/screening.h"

namespace wholeop::ir {
namespace {

std::optional<Attribute> extract(Attributes& attributes, std::string_view name) {
  const auto found = std::ranges::find(attributes, name, &NamedAttribute::name);
  if (found == attributes.end()) return std::nullopt;
  Attribute value = std::move(found->value);
  attributes.erase(found);
  return value;
}

template <typename T>
const T* held(const std::optional<Attribute>& attribute) {
  return attribute ? attribute->as_if<T>() : nullptr;
}

/// Leaves an op that is not in the form that we know as it is.
void recognise_composite(Op& op) {
  if (op.name != "stablehlo.composite" || !op.regions.empty()) return;
  Attributes others = op.attributes;
  const auto name = extract(others, "name");
  const auto symbol = extract(others, "decomposition");
  const auto version = extract(others, "version");
  const auto attributes = extract(others, "composite_attributes");
  const auto* const reference = held<Verbatim>(symbol);
  if (held<std::string>(name) == nullptr || reference == nullptr ||
      !reference->text.starts_with('@'))
    return;

  Scanner callee(std::string_view(reference->text).substr(1));
  Composite composite{
      .name = *held<std::string>(name),
      .version = 0,
      .decomposition = callee.peek() == '"' ? callee.string() : std::string(callee.word())};
  if (const auto* number = held<Verbatim>(version))
    std::from_chars(number->text.data(), number->text.data() + number->text.size(),
                    composite.version);
  if (const auto* given = held<Attributes>(attributes)) composite.attributes = *given;
  op.composite = std::move(composite);
  op.attributes = std::move(others);
}

/// Reads one op at the top of a module, with its values in a function of their own.
class OpParser {
 public:
  OpParser(Scanner& in, std::size_t& count) : in_(in), count_(count) {}

  Op op() {
    std::vector<std::pair<std::string_view, std::size_t>> names;
    if (in_.peek() == '%') {
      in_.list("=", [&] {
        const std::string_view name = value_name();
        names.emplace_back(name, in_.take(":") ? whole_number() : 1);
      });
    }
    Op made{.name = in_.string(), .origin = count_++};
    in_.expect("(");
    in_.list(")", [&] { made.operands.push_back(use()); });
    if (in_.peek() == '[')
      in_.fail(made.name + " branches to another block, which StableHLO cannot");
    if (in_.peek() == '<') properties(made);
    if (in_.take("(")) in_.list(")", [&] { made.regions.push_back(region()); });
    if (in_.peek() == '{') std::ranges::move(in_.dictionary(), std::back_inserter(made.attributes));
    types(made);
    made.location = in_.location();

    std::size_t named = 0;
    for (const auto& [name, count] : names) {
      if (count == 0 || count > made.results.size() - named)
        in_.fail("an op has fewer results than names");
      define(name, made.results[named], count);
      named += count;
    }
    recognise_composite(made);
    return made;
  }

  Function function;

 private:
  struct Group {
    ValueId first = 0;
    std::size_t count = 0;
  };

  std::string_view value_name() {
    in_.expect("%");
    return in_.word();
  }

  std::size_t whole_number() {
    const std::string_view text = in_.word();
    std::size_t number = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc())
      in_.fail("expected a number");
    return number;
  }

  void define(std::string_view name, ValueId first, std::size_t count) {
    shadowed_.emplace_back(name, std::exchange(values_[name], {first, count}));
  }

  ValueId use() {
    const std::string_view name = value_name();
    const std::size_t index = in_.take("#") ? whole_number() : 0;
    const Group group = values_[name];
    if (index >= group.count) in_.fail("%" + std::string(name) + " is used before it is defined");
    return group.first + index;
  }

  ValueId new_value() {
    const std::string_view text = in_.type();
    const std::optional<Type> type = type_from(text);
    const ValueId value = function.add_value(type.value_or(Type{DType::Bool, {0}}));
    if (!type) function.foreign_types[value] = text;
    return value;
  }

  /// MLIR takes the properties of the ops that it knows among their attributes too.
  void properties(Op& made) {
    if (!made.name.starts_with("stablehlo.") && made.name != "func.func") {
      made.properties = in_.until(" \t\r\n");
      return;
    }
    in_.expect("<");
    made.attributes = in_.dictionary();
    in_.expect(">");
  }

  void types(Op& made) {
    in_.expect(":");
    in_.expect("(");
    in_.list(")", [&] { in_.type(); });
    in_.expect("->");
    const auto result = [&] { made.results.push_back(new_value()); };
    in_.take("(") ? in_.list(")", result) : result();
  }

  Block region() {
    const std::size_t outer = shadowed_.size();
    Block block{.terminator = ""};
    in_.expect("{");
    if (in_.take("^")) {
      in_.word();
      if (in_.take("(")) in_.list(")", [&] { argument(block); });
      in_.expect(":");
    }
    while (!in_.take("}")) {
      if (in_.peek() == '^') in_.fail("a region has several blocks, which in StableHLO none can");
      block.ops.push_back(op());
    }
    if (!block.ops.empty() && is_plain_return(block.ops.back())) {
      block.terminator = std::move(block.ops.back().name);
      block.results = std::move(block.ops.back().operands);
      block.terminator_location = std::move(block.ops.back().location);
      block.ops.pop_back();
    }
    for (; shadowed_.size() > outer; shadowed_.pop_back())
      values_[shadowed_.back().first] = shadowed_.back().second;
    return block;
  }

  static bool is_plain_return(const Op& op) {
    return op.name.ends_with(".return") && op.results.empty() && op.attributes.empty() &&
           op.regions.empty() && op.properties.empty();
  }

  void argument(Block& block) {
    const std::string_view name = value_name();
    in_.expect(":");
    block.arguments.push_back(new_value());
    define(name, block.arguments.back(), 1);
    if (std::string location = in_.location(); !location.empty())
      function.argument_locations[block.arguments.back()] = std::move(location);
  }

  Scanner& in_;
  std::size_t& count_;
  std::unordered_map<std::string_view, Group> values_;
  /// What each name stood for before the regions that are open defined it.
  std::vector<std::pair<std::string_view, Group>> shadowed_;
};

Surroundings::Item add_item(Scanner& in, std::size_t& count, Module& module) {
  const std::size_t start = in.position();
  OpParser parser(in, count);
  Op op = parser.op();
  const auto symbol = extract(op.attributes, "sym_name");
  const auto* const name = held<std::string>(symbol);
  if (op.name != "func.func" || name == nullptr || name->empty() || op.regions.size() != 1 ||
      op.regions[0].terminator != "func.return")
    return {.text = std::string(in.since(start))};

  // Its composites would be taken to name the functions of this module.
  for_each_op(op.regions[0], [&](const Op& inner) {
    if (inner.name == "builtin.module") in.fail("the function " + quote(*name) + " holds a module");
  });
  if (module.find(*name) != nullptr) in.fail("two functions are named " + quote(*name));
  Function& function = *name == "main" ? module.main : module.decompositions[*name];
  function = std::move(parser.function);
  function.name = *name;
  function.body = std::move(op.regions[0]);
  function.location = std::move(op.location);
  extract(op.attributes, "function_type");
  function.attributes = std::move(op.attributes);
  return {.function = *name};
}

}  // namespace

Module parse(std::string_view text) {
  require_within_limits(text);
  Scanner in(text);
  while (in.peek() == '#' || in.peek() == '!') in.until("\n");
  for (const char* token : {"\"builtin.module\"", "(", ")"}) in.expect(token);
  if (in.peek() == '<') in.until(" \t\r\n");
  in.expect("(");
  in.expect("{");
  Surroundings surroundings{.opening = std::string(in.since(0))};
  if (in.take("^")) {
    in.word();
    in.expect(":");
    surroundings.opening = in.since(0);
  }

  Module module{.main = {}};
  for (std::size_t count = 0; in.peek() != '}';)
    surroundings.items.push_back(add_item(in, count, module));
  surroundings.closing = in.rest();
  module.surroundings = std::move(surroundings);
  return module;
}

}  // namespace wholeop::ir
