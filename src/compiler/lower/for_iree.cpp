#include "compiler/lower/for_iree.h"

#include <map>
#include <ranges>
#include <set>
#include <utility>

namespace wholeop::compiler {
namespace {

using ir::Op;
using ir::ValueId;

/// An optimizer counts its steps once for each parameter. IREE would join all those sums into one
/// dispatch, with more buffers than it can bind.
void keep_counters_apart(ir::Function& main) {
  const std::set<ValueId> arguments(main.body.arguments.begin(), main.body.arguments.end());
  std::vector<Op>& ops = main.body.ops;
  for (Op& given : std::exchange(ops, {})) {
    Op& op = ops.emplace_back(std::move(given));
    if (op.name != "stablehlo.add" || main.types[op.results[0]].rank() > 0 ||
        !arguments.contains(op.operands[0]))
      continue;
    const ValueId sum = main.add_value(main.types[op.results[0]]);
    ops.push_back({.name = "stablehlo.optimization_barrier",
                   .operands = {sum},
                   .results = std::exchange(op.results, {sum}),
                   .origin = op.origin});
  }
}

/// IREE 3.14 moves a conversion above a reshape or a transpose that has no other reader. If that
/// happens only after it has merged equal conversions, it leaves invalid IR. Each decomposition
/// converts its half operands, so if only those read a view, each gets its own. An attribute keeps
/// IREE from merging the copies.
class ViewCopier {
 public:
  explicit ViewCopier(ir::Function& main) : main_(main) {}

  void run() && {
    std::set<ValueId> shared(main_.body.results.begin(), main_.body.results.end());
    for (const Op& op : std::views::reverse(main_.body.ops)) {
      const bool is_copied = is_half_view(op) && !shared.contains(op.results[0]);
      if (!is_copied && !op.composite && op.name != "stablehlo.convert")
        shared.insert(op.operands.begin(), op.operands.end());
    }
    for (Op& op : std::exchange(main_.body.ops, {})) {
      if (is_half_view(op) && !shared.contains(op.results[0])) {
        views_[op.results[0]].op = op;
        continue;
      }
      for (ValueId& operand : op.operands) operand = own(operand);
      main_.body.ops.push_back(std::move(op));
    }
  }

 private:
  struct View {
    Op op;
    std::int64_t copies = 0;
  };

  [[nodiscard]] bool is_half_view(const Op& op) const {
    return (op.name == "stablehlo.reshape" || op.name == "stablehlo.transpose") &&
           is_half(main_.types[op.results[0]].dtype);
  }

  ValueId own(ValueId value) {
    const auto found = views_.find(value);
    if (found == views_.end()) return value;
    Op view = found->second.op;
    if (const std::int64_t number = found->second.copies++)
      view.attributes.push_back({"wholeop.copy", number});
    view.operands = {own(view.operands[0])};
    view.results = {main_.add_value(main_.types[value])};
    return main_.body.ops.emplace_back(std::move(view)).results[0];
  }

  ir::Function& main_;
  std::map<ValueId, View> views_;
};

}  // namespace

void steer_around_iree(ir::Module& module) {
  keep_counters_apart(module.main);
  ViewCopier(module.main).run();
}

}  // namespace wholeop::compiler
