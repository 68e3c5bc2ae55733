#include "compiler/foreign/dissection.h"

#include <map>
#include <utility>

#include "compiler/lower/clean_up.h"

namespace wholeop::compiler {

ParsedModule tapped(ParsedModule parsed, const std::vector<ir::ValueId>& values) {
  ir::Function& main = parsed.module.main;
  main.body.results = values;
  main.attributes.reset();
  remove_dead_ops(main, [](const ir::Op&) { return true; });
  parsed.drop_unused();
  return parsed;
}

ParsedModule isolated(ParsedModule parsed, const std::vector<size_t>& places,
                      const std::vector<ir::ValueId>& values) {
  ir::Function& main = parsed.module.main;
  const std::vector<ir::Op> all = std::exchange(main.body.ops, {});
  std::map<ir::ValueId, const ir::Op*> constants;
  for (const ir::Op& op : all) {
    if (op.name == "stablehlo.constant") constants[op.results[0]] = &op;
  }
  main.body.arguments.clear();
  for (const size_t place : places) {
    ir::Op op = all.at(place);
    for (ir::ValueId& operand : op.operands) {
      const auto constant = constants.find(operand);
      operand = main.add_value(main.types[operand]);
      if (constant == constants.end()) {
        main.body.arguments.push_back(operand);
      } else {
        main.body.ops.emplace_back(*constant->second).results = {operand};
      }
    }
    main.body.ops.push_back(std::move(op));
  }
  return tapped(std::move(parsed), values);
}

}  // namespace wholeop::compiler
