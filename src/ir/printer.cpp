// Prints MLIR's generic op form. MLIR itself verifies and pretty-prints the text.
#include <string>

#include "ir/module.h"

namespace wholeop::ir {
namespace {

Attributes attributes_of(const Op& op) {
  if (!op.composite) return op.attributes;
  return {{"name", op.composite->name},
          {"version", Verbatim{std::to_string(op.composite->version) + " : i32"}},
          {"composite_attributes", op.composite->attributes},
          {"decomposition", Verbatim{'@' + quote(op.composite->decomposition)}}};
}

class FunctionPrinter {
 public:
  FunctionPrinter(const Function& function, std::string& out) : function_(function), out_(out) {}

  void print(const std::string& visibility) {
    Attributes attributes{
        {"sym_name", function_.name},
        {"sym_visibility", visibility},
        {"function_type", Verbatim{signature(function_.body.arguments, function_.body.results)}}};
    if (!function_.donations.empty()) attributes.push_back({"arg_attrs", argument_attributes()});
    out_ += "\"func.func\"() (";
    print_block(function_.body, "func.return");
    out_ += ") " + to_string(attributes) + " : () -> ()\n";
  }

 private:
  [[nodiscard]] List argument_attributes() const {
    List list(function_.body.arguments.size(), Attributes{});
    for (const auto& [argument, result] : function_.donations) {
      list[argument] =
          Attributes{{"tf.aliasing_output", Verbatim{std::to_string(result) + " : i32"}}};
    }
    return list;
  }

  [[nodiscard]] std::string values(const std::vector<ValueId>& ids, bool named, bool typed) const {
    std::string text;
    for (const ValueId id : ids) {
      if (!text.empty()) text += ", ";
      if (named) text += '%' + std::to_string(id);
      if (named && typed) text += ": ";
      if (typed) text += to_string(function_.types[id]);
    }
    return text;
  }

  [[nodiscard]] std::string signature(const std::vector<ValueId>& from,
                                      const std::vector<ValueId>& to) const {
    return '(' + values(from, false, true) + ") -> (" + values(to, false, true) + ')';
  }

  void print_block(const Block& block, const char* terminator) {
    out_ += "{\n^bb0(" + values(block.arguments, true, true) + "):\n";
    for (const Op& op : block.ops) print_op(op);
    print_op(Op{.name = terminator, .operands = block.results});
    out_ += '}';
  }

  void print_op(const Op& op) {
    if (!op.results.empty()) out_ += values(op.results, true, false) + " = ";
    out_ += quote(op.name) + '(' + values(op.operands, true, false) + ')';
    for (const Block& region : op.regions) {
      out_ += &region == &op.regions.front() ? " (" : ", ";
      print_block(region, "stablehlo.return");
    }
    if (!op.regions.empty()) out_ += ')';
    if (op.composite || !op.attributes.empty()) out_ += ' ' + to_string(attributes_of(op));
    out_ += " : " + signature(op.operands, op.results) + '\n';
  }

  const Function& function_;
  std::string& out_;
};

}  // namespace

std::string print(const Module& module) {
  std::string out = "\"builtin.module\"() ({\n";
  FunctionPrinter(module.main, out).print("public");
  for (const auto& [name, function] : module.decompositions) {
    FunctionPrinter(function, out).print("private");
  }
  return out + "}) {sym_name = \"wholeop\"} : () -> ()\n";
}

}  // namespace wholeop::ir
