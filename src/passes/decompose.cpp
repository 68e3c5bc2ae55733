#include "passes/decompose.h"

#include <utility>
#include <vector>

namespace wholeop::passes {
namespace {

using ir::ValueId;

/// Copies one function's ops into another.
class Inliner {
 public:
  Inliner(const ir::Module& module, const std::function<bool(const ir::Op&)>& selected,
          const ir::Function& from, ir::Function& into)
      : module_(module), selected_(selected), from_(from), into_(into), ids_(from.types.size()) {}

  /// Gives the results. `origin`, if set, replaces that of each op.
  std::vector<ValueId> copy(const ir::Block& source, const std::vector<ValueId>& arguments,
                            ir::Block& target, std::optional<size_t> origin) {
    bind(source.arguments, arguments);
    for (const ir::Op& original : source.ops) {
      ir::Op op = original;
      op.origin = origin.value_or(op.origin);
      op.operands = renamed(op.operands);
      if (op.composite && selected_(op)) {
        const ir::Function& callee = module_.decompositions.at(op.composite->decomposition);
        bind(op.results, Inliner(module_, selected_, callee, into_)
                             .copy(callee.body, op.operands, target, op.origin));
        continue;
      }
      for (ir::Block& region : op.regions) region = copy_block(region, op.origin);
      op.results = fresh(original.results);
      bind(original.results, op.results);
      target.ops.push_back(std::move(op));
    }
    return renamed(source.results);
  }

  ir::Block copy_block(const ir::Block& source, std::optional<size_t> origin) {
    ir::Block block{.arguments = fresh(source.arguments)};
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
    for (ValueId& id : ids) id = into_.add_value(from_.types[id]);
    return ids;
  }

  const ir::Module& module_;
  const std::function<bool(const ir::Op&)>& selected_;
  const ir::Function& from_;
  ir::Function& into_;
  std::vector<ValueId> ids_;
};

}  // namespace

void decompose(const ir::Module& module, ir::Function& function,
               const std::function<bool(const ir::Op&)>& selected) {
  ir::Function result{.name = function.name, .donations = function.donations};
  result.body = Inliner(module, selected, function, result).copy_block(function.body, std::nullopt);
  function = std::move(result);
}

}  // namespace wholeop::passes
