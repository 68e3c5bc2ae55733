// Prints MLIR's generic op form. MLIR itself verifies and pretty-prints the text.
#include <algorithm>
#include <set>
#include <string>

#include "ir/module.h"

namespace wholeop::ir {
namespace {

Attributes attributes_of(const Op& op, const Composite& composite) {
  Attributes attributes = op.attributes;
  attributes.insert(attributes.end(),
                    {{"name", composite.name},
                     {"version", Verbatim{std::to_string(composite.version) + " : i32"}},
                     {"composite_attributes", composite.attributes},
                     {"decomposition", Verbatim{'@' + quote(composite.decomposition)}}});
  return attributes;
}

std::string after_space(const std::string& text) { return text.empty() ? text : ' ' + text; }

class FunctionPrinter {
 public:
  /// MLIR gives what has no location its place in this text. `absent` stands in for it.
  FunctionPrinter(const Function& function, const Distribution& distribution,
                  const std::string& absent, std::string& out)
      : function_(function), distribution_(distribution), absent_(absent), out_(out) {}

  void print() {
    Attributes attributes = function_.attributes.value_or(Attributes{
        {"sym_visibility", std::string(function_.name == "main" ? "public" : "private")}});
    attributes.push_back({"sym_name", function_.name});
    attributes.push_back(
        {"function_type", Verbatim{signature(function_.body.arguments, function_.body.results)}});
    const bool is_sharded = distribution_.mesh != nullptr;
    if (is_sharded || !function_.donations.empty())
      attributes.push_back({"arg_attrs", argument_attributes()});
    if (is_sharded) attributes.push_back({"res_attrs", annotations(distribution_.results)});
    out_ += "\"func.func\"() (";
    print_block(function_.body, "func.return");
    out_ += ") " + to_string(attributes) + " : () -> ()" + located(function_.location) + '\n';
  }

 private:
  [[nodiscard]] std::string located(const std::string& location) const {
    return after_space(location.empty() ? absent_ : location);
  }

  static List annotations(const std::vector<ShardingRef>& shardings) {
    List list(shardings.size(), Attributes{});
    for (size_t i = 0; i < shardings.size(); ++i) {
      if (shardings[i] != nullptr)
        list[i] = Attributes{{"sdy.sharding", sharding_attribute(shardings[i])}};
    }
    return list;
  }

  [[nodiscard]] List argument_attributes() const {
    List list = annotations(distribution_.arguments);
    list.resize(function_.body.arguments.size(), Attributes{});
    for (const auto& [argument, result] : function_.donations) {
      std::get<Attributes>(list[argument])
          .push_back({"tf.aliasing_output", Verbatim{std::to_string(result) + " : i32"}});
    }
    return list;
  }

  [[nodiscard]] std::string values(const std::vector<ValueId>& ids, bool named, bool typed) const {
    std::string text;
    for (const ValueId id : ids) {
      if (!text.empty()) text += ", ";
      if (named) text += '%' + std::to_string(id);
      if (named && typed) text += ": ";
      if (typed) text += function_.type_text(id);
      if (!named || !typed) continue;
      const auto found = function_.argument_locations.find(id);
      text += located(found != function_.argument_locations.end() ? found->second : "");
    }
    return text;
  }

  [[nodiscard]] std::string signature(const std::vector<ValueId>& from,
                                      const std::vector<ValueId>& to) const {
    return '(' + values(from, false, true) + ") -> (" + values(to, false, true) + ')';
  }

  void print_block(const Block& block, const char* usual_terminator) {
    const std::string terminator = block.terminator.value_or(usual_terminator);
    if (terminator.empty() && block.ops.empty() && block.arguments.empty()) {
      out_ += "{}";
      return;
    }
    out_ += "{\n^bb0(" + values(block.arguments, true, true) + "):\n";
    for (const Op& op : block.ops) print_op(op);
    if (!terminator.empty()) {
      print_op(
          {.name = terminator, .operands = block.results, .location = block.terminator_location});
    }
    out_ += '}';
  }

  void print_op(const Op& op) {
    if (!op.results.empty()) out_ += values(op.results, true, false) + " = ";
    out_ +=
        quote(op.name) + '(' + values(op.operands, true, false) + ')' + after_space(op.properties);
    for (const Block& region : op.regions) {
      out_ += &region == &op.regions.front() ? " (" : ", ";
      print_block(region, "stablehlo.return");
    }
    if (!op.regions.empty()) out_ += ')';
    if (op.composite) {
      out_ += ' ' + to_string(attributes_of(op, *op.composite));
    } else if (!op.attributes.empty()) {
      out_ += ' ' + to_string(op.attributes);
    }
    out_ += " : " + signature(op.operands, op.results) + located(op.location) + '\n';
  }

  const Function& function_;
  const Distribution& distribution_;
  const std::string& absent_;
  std::string& out_;
};

Surroundings our_surroundings(const Distribution& distribution, const std::string& absent) {
  const auto ending = [&](const Attributes& attributes) {
    return to_string(attributes) + " : () -> ()" + after_space(absent);
  };
  Attributes attributes{{"sym_name", std::string("wholeop")}};
  if (distribution.replicas > 1) {
    attributes.push_back(
        {"mhlo.num_replicas", Verbatim{std::to_string(distribution.replicas) + " : i32"}});
  }
  Surroundings ours{.opening = "\"builtin.module\"() ({",
                    .closing = "}) " + ending(attributes) + '\n'};
  if (distribution.mesh != nullptr) {
    ours.items.push_back(
        {.text = "\"sdy.mesh\"() " + ending({{"sym_name", std::string(kMeshSymbol)},
                                             {"mesh", mesh_attribute(*distribution.mesh)}})});
  }
  ours.items.push_back({.function = "main"});
  return ours;
}

}  // namespace

std::string print(const Module& module) {
  const auto is_located = [](const Function& function) { return !function.location.empty(); };
  const bool has_locations =
      is_located(module.main) || std::ranges::any_of(module.decompositions, [&](const auto& named) {
        return is_located(named.second);
      });
  const std::string absent = has_locations ? "loc(unknown)" : "";
  const Surroundings ours = our_surroundings(module.distribution, absent);
  const Distribution none;
  const Surroundings& surroundings = module.surroundings ? *module.surroundings : ours;
  std::string out = surroundings.opening + '\n';
  std::set<const Function*> printed;
  const auto print_once = [&](const Function* function) {
    if (function == nullptr || !printed.insert(function).second) return;
    FunctionPrinter(*function, function == &module.main ? module.distribution : none, absent, out)
        .print();
  };
  for (const auto& [function, text] : surroundings.items) {
    print_once(module.find(function));
    if (!text.empty()) out += text + '\n';
  }
  for (const auto& [name, function] : module.decompositions) print_once(&function);
  return out + surroundings.closing;
}

std::string location(std::string_view label, std::string_view file, std::int64_t line) {
  const std::string place = '(' + quote(file) + ':' + std::to_string(line) + ":0)";
  return "loc(" + quote(label) + (file.empty() ? "" : place) + ')';
}

}  // namespace wholeop::ir
