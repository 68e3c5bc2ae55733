#include "ops/emit.h"

#include <string>
#include <utility>

#include "ops/catalogue.h"
#include "ops/versions.h"

namespace wholeop::ops {

ir::Attributes composite_attributes(const Call& call) {
  ir::Attributes attributes = call.attributes;
  if (call.has_optional_operands) {
    ir::List names;
    for (const Operand& operand : call.operands) {
      names.emplace_back(operand.position ? operand.name + '.' + std::to_string(*operand.position)
                                          : operand.name);
    }
    attributes.push_back({"operand_names", names});
  }
  if (const auto& all = call.entry->traits.result_names; !all.empty()) {
    ir::List names;
    for (const Result& result : call.results) names.emplace_back(all.at(result.index));
    attributes.push_back({"result_names", names});
  }
  return attributes;
}

Values emit(ir::Builder& builder, const Call& call, const Values& operands,
            std::map<std::size_t, ir::Number> constants) {
  if (call.entry->is_composite()) return emit_whole(builder, call, operands);
  return Context(builder, call, operands, std::move(constants)).lower();
}

Values emit_whole(ir::Builder& builder, const Call& call, const Values& operands) {
  const Entry& entry = *call.entry;
  return builder.composite({entry.composite_name(), version_of(call), composite_attributes(call),
                            /*decomposition=*/"", std::to_string(static_cast<int>(call.precision))},
                           operands, call.result_types(),
                           [&](ir::Builder& inner, const Values& arguments) {
                             return Context(inner, call, arguments).lower();
                           });
}

ir::Module emit_alone(const Call& call) {
  ir::Module module;
  ir::Builder builder(module);
  Values operands;
  for (const Operand& operand : call.operands) {
    operands.push_back(builder.add_argument(operand.type));
  }
  builder.set_results(emit(builder, call, operands));
  return module;
}

}  // namespace wholeop::ops
