#include "compiler/lower/decompose.h"

#include <utility>
#include <vector>

#include "compiler/lower/clean_up.h"

namespace wholeop::compiler {
namespace {

using ir::ValueId;

/// Copies one function's ops into another.
class Inliner {
 public:
  Inliner(const ir::Module& module, const Decomposes& selected, const ir::Function& from,
          ir::Function& into)
      : module_(module), selected_(selected), from_(from), into_(into), ids_(from.types.size()) {}

  /// Gives the results. `origin`, if set, replaces that of each op.
  std::vector<ValueId> copy(const ir::Block& source, const std::vector<ValueId>& arguments,
                            ir::Block& target, std::optional<size_t> origin) {
    bind(source.arguments, arguments);
    for (const ir::Op& original : source.ops) {
      ir::Op op{.name = original.name,
                .operands = original.operands,
                .results = original.results,
                .attributes = original.attributes,
                .composite = original.composite,
                .origin = origin.value_or(original.origin),
                .location = original.location,
                .properties = original.properties};
      if (location_ != nullptr) op.location = *location_;
      op.operands = renamed(op.operands);
      const ir::Function* const callee =
          op.composite ? module_.find(op.composite->decomposition) : nullptr;
      if (callee != nullptr && selected_(original, op.origin, from_)) {
        Inliner inner(module_, selected_, *callee, into_);
        if (!op.location.empty()) inner.location_ = &op.location;
        bind(op.results, inner.copy(callee->body, op.operands, target, op.origin));
        continue;
      }
      for (const ir::Block& region : original.regions)
        op.regions.push_back(copy_block(region, origin));
      op.results = fresh(original.results);
      bind(original.results, op.results);
      target.ops.push_back(std::move(op));
    }
    return renamed(source.results);
  }

  ir::Block copy_block(const ir::Block& source, std::optional<size_t> origin) {
    ir::Block block{.arguments = fresh(source.arguments),
                    .terminator = source.terminator,
                    .terminator_location = source.terminator_location};
    block.results = copy(source, block.arguments, block, origin);
    return block;
  }

 private:
  void bind(const std::vector<ValueId>& old_ids, const std::vector<ValueId>& new_ids) {
    for (size_t i = 0; i < old_ids.size(); ++i) ids_[old_ids[i]] = new_ids[i];
  }

  [[nodiscard]] std::vector<ValueId> renamed(std::vector<ValueId> ids) const {
    for (ValueId& id : ids) id = ids_[id];
    return ids;
  }

  std::vector<ValueId> fresh(std::vector<ValueId> ids) {
    for (ValueId& id : ids) {
      const ValueId old = std::exchange(id, into_.add_value(from_.types[id]));
      if (from_.foreign_types.contains(old)) into_.foreign_types[id] = from_.foreign_types.at(old);
      if (from_.argument_locations.contains(old))
        into_.argument_locations[id] = from_.argument_locations.at(old);
    }
    return ids;
  }

  const ir::Module& module_;
  const Decomposes& selected_;
  const ir::Function& from_;
  ir::Function& into_;
  std::vector<ValueId> ids_;
  /// If set, it replaces that of each op.
  const std::string* location_ = nullptr;
};

}  // namespace

void decompose(const ir::Module& module, ir::Function& function, const Decomposes& selected) {
  ir::Function result{.name = function.name,
                      .donations = function.donations,
                      .location = function.location,
                      .attributes = function.attributes};
  result.body = Inliner(module, selected, function, result).copy_block(function.body, std::nullopt);
  function = std::move(result);
}

std::vector<ir::Op> spell_out(const ir::Builder::Body& body, const ir::Op& op,
                              ir::Function& function) {
  ir::Module alone;
  ir::Builder builder(alone);
  ir::Values arguments;
  for (const ValueId id : op.operands)
    arguments.push_back(builder.add_argument(function.types[id]));
  builder.set_results(body(builder, arguments));
  clean_up(alone);

  ir::Block block;
  const Decomposes all = [](const ir::Op&, size_t, const ir::Function&) { return true; };
  const std::vector<ValueId> results = Inliner(alone, all, alone.main, function)
                                           .copy(alone.main.body, op.operands, block, op.origin);
  for (size_t i = 0; i < results.size(); ++i)
    block.ops.push_back({.name = "stablehlo.reshape",
                         .operands = {results[i]},
                         .results = {op.results.at(i)},
                         .origin = op.origin});
  for (ir::Op& each : block.ops) each.location = op.location;
  return std::move(block.ops);
}

}  // namespace wholeop::compiler
