#include "targets/cuda/narrow_products.h"

#include <algorithm>
#include <map>
#include <optional>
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
        readers_.emplace(operand, op.results.size() == 1
                                      ? Reader{op.name, op.results[0], op.operands}
                                      : Reader());
      std::ranges::for_each(op.regions, add_results);
      if (op.operands.size() != 1 || op.results.size() != 1) return;
      const ir::DType from = function.types[op.operands[0]].dtype;
      const bool moves = op.name == "stablehlo.reshape" || op.name == "stablehlo.broadcast_in_dim";
      if (op.name == "stablehlo.convert" && is_half(from)) widened_from_[op.results[0]] = from;
      if (moves && widened_from_.contains(op.operands[0]))
        widened_from_[op.results[0]] = widened_from_[op.operands[0]];
    });
  }

  // XLA drops the conversions to float32 and back.
  void run(ir::Block& block) {
    for (Op& op : std::exchange(block.ops, {})) {
      for (ir::Block& region : op.regions) run(region);
      const std::optional<ir::DType> half = narrow_type(op);
      if (!half) {
        block.ops.push_back(std::move(op));
        continue;
      }
      const auto narrow = [&](ValueId like) {
        return function_.add_value({*half, function_.types[like].shape});
      };
      const auto conversion = [origin = op.origin](ValueId from, ValueId to) {
        return Op{
            .name = "stablehlo.convert", .operands = {from}, .results = {to}, .origin = origin};
      };
      for (ValueId& operand : op.operands) {
        if (function_.types[operand].dtype == *half) continue;
        block.ops.push_back(conversion(operand, narrow(operand)));
        operand = block.ops.back().results[0];
      }
      const ValueId result = std::exchange(op.results[0], narrow(op.results[0]));
      Op widening = conversion(op.results[0], result);
      block.ops.push_back(std::move(op));
      block.ops.push_back(std::move(widening));
    }
  }

 private:
  struct Reader {
    std::string name;
    ValueId result = 0;
    std::vector<ValueId> operands;
  };

  /// The type that the op is to compute in, if that changes.
  std::optional<ir::DType> narrow_type(const Op& op) {
    if (op.results.size() != 1) return std::nullopt;
    if (const auto sum = biased_.find(op.results[0]); sum != biased_.end()) return sum->second;
    const bool is_convolution = op.name == "stablehlo.convolution";
    if (!is_convolution && op.name != "stablehlo.dot_general") return std::nullopt;
    const ir::DType half = function_.types[op.operands[0]].dtype;
    if (!is_half(half)) return std::nullopt;
    if (is_convolution || is_only_rounded(op.results[0], half)) return half;
    // A product may overflow float16 where its sum does not.
    if (half != ir::DType::BF16 || readers_.count(op.results[0]) != 1) return std::nullopt;
    const Reader& sum = readers_.find(op.results[0])->second;
    if (sum.name != "stablehlo.add" || !is_only_rounded(sum.result, half)) return std::nullopt;
    const auto bias = widened_from_.find(sum.operands[1]);
    if (bias == widened_from_.end() || bias->second != half) return std::nullopt;
    return biased_[sum.result] = half;
  }

  [[nodiscard]] bool is_only_rounded(ValueId value, ir::DType dtype) const {
    const auto [first, last] = readers_.equal_range(value);
    return std::all_of(first, last, [&](const auto& each) {
      const auto& [name, result, operands] = each.second;
      if (name == "stablehlo.convert") return function_.types[result].dtype == dtype;
      return (name == "stablehlo.reshape" || name == "stablehlo.transpose") &&
             is_only_rounded(result, dtype);
    });
  }

  ir::Function& function_;
  std::multimap<ValueId, Reader> readers_;
  /// The values that hold nothing but halves.
  std::map<ValueId, ir::DType> widened_from_;
  /// The sums of a narrowed product and its bias.
  std::map<ValueId, ir::DType> biased_;
};

}  // namespace

void narrow_products(ir::Module& module) {
  for (ir::Function* function : module.functions()) Narrowing(*function).run(function->body);
}

}  // namespace wholeop::cuda
