#include "targets/cuda/narrow_products.h"

#include <algorithm>
#include <map>
#include <utility>

namespace wholeop::cuda {
namespace {

using ir::Op;
using ir::ValueId;

class Narrowing {
 public:
  explicit Narrowing(ir::Function& function) : function_(function) {
    const auto add_results = [&](const ir::Block& block) {
      for (const ValueId result : block.results) readers_.emplace(result, Reader());
    };
    add_results(function.body);
    for_each_op(function.body, [&](const Op& op) {
      for (const ValueId operand : op.operands)
        readers_.emplace(operand,
                         op.results.size() == 1 ? Reader{op.name, op.results[0]} : Reader());
      std::ranges::for_each(op.regions, add_results);
    });
  }

  // XLA drops the conversion to float32 and back.
  void run(ir::Block& block) {
    for (Op& given : std::exchange(block.ops, {})) {
      Op& op = block.ops.emplace_back(std::move(given));
      for (ir::Block& region : op.regions) run(region);
      const bool is_convolution = op.name == "stablehlo.convolution";
      if (!is_convolution && op.name != "stablehlo.dot_general") continue;
      const ir::Type half{function_.types[op.operands[0]].dtype,
                          function_.types[op.results[0]].shape};
      if (!is_half(half.dtype) || (!is_convolution && !is_only_rounded(op.results[0], half.dtype)))
        continue;
      const ValueId narrow = function_.add_value(half);
      block.ops.push_back({.name = "stablehlo.convert",
                           .operands = {narrow},
                           .results = std::exchange(op.results, {narrow}),
                           .origin = op.origin});
    }
  }

 private:
  struct Reader {
    std::string name;
    ValueId result = 0;
  };

  [[nodiscard]] bool is_only_rounded(ValueId value, ir::DType dtype) const {
    const auto [first, last] = readers_.equal_range(value);
    return std::all_of(first, last, [&](const auto& each) {
      const auto& [name, result] = each.second;
      if (name == "stablehlo.convert") return function_.types[result].dtype == dtype;
      return (name == "stablehlo.reshape" || name == "stablehlo.transpose") &&
             is_only_rounded(result, dtype);
    });
  }

  ir::Function& function_;
  std::multimap<ValueId, Reader> readers_;
};

}  // namespace

void narrow_products(ir::Module& module) {
  for (ir::Function* function : module.functions()) Narrowing(*function).run(function->body);
}

}  // namespace wholeop::cuda
