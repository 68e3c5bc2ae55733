#include "compiler/lower/simplify.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>

#include "compiler/constants.h"

namespace wholeop::compiler {
namespace {

using ir::DType;
using ir::Op;
using ir::ValueId;

bool is(const Op& op, std::string_view name) {
  return op.name.starts_with("stablehlo.") && op.name.substr(op.name.find('.') + 1) == name;
}

/// Not those that have effects, that hold values apart, or that a location names for its own sake.
bool may_merge(const Op& op) {
  constexpr std::array kKeptApart{"all_gather",
                                  "all_reduce",
                                  "all_to_all",
                                  "collective_broadcast",
                                  "collective_permute",
                                  "reduce_scatter",
                                  "composite",
                                  "convolution",
                                  "custom_call",
                                  "dot_general",
                                  "optimization_barrier",
                                  "while"};
  return op.name.starts_with("stablehlo.") &&
         std::ranges::none_of(kKeptApart, [&](const char* name) { return is(op, name); });
}

class Simplifier {
 public:
  explicit Simplifier(ir::Function& function) : function_(function) {}

  void run(ir::Block& block) && {
    for (Op& op : std::exchange(block.ops, {})) {
      for (ValueId& operand : op.operands) operand = current(operand);
      for (ir::Block& region : op.regions) Simplifier(function_).run(region);
      add(std::move(op));
    }
    for (ValueId& result : block.results) result = current(result);
    block.ops = std::move(ops_);
  }

 private:
  void add(Op op) {
    if (op.results.size() == 1) {
      const std::optional<ValueId> same = rewrite(op);
      if (same) {
        replaced_[op.results[0]] = *same;
        return;
      }
    }
    if (may_merge(op)) {
      const auto [found, is_new] = known_.try_emplace(key_of(op), op.results);
      for (size_t i = 0; !is_new && i < op.results.size(); ++i)
        replaced_[op.results[i]] = found->second[i];
      if (!is_new) return;
    }
    note_number(op);
    for (const ValueId result : op.results) producers_[result] = ops_.size();
    ops_.push_back(std::move(op));
  }

  /// Gives the value that the op only repeats, or may change it into a simpler one.
  std::optional<ValueId> rewrite(Op& op) {
    if (is(op, "convert")) convert_number(op);
    if (is(op, "transpose")) join_transposes(op);
    if (is(op, "add") || is(op, "subtract") || is(op, "multiply") || is(op, "divide")) {
      if (const auto same = untouched_operand(op)) return same;
      compute_before_reshapes(op);
    }
    if (!is(op, "reshape")) return std::nullopt;
    if (const Op* const inner = producer(op.operands[0], "reshape")) op.operands = inner->operands;
    return type(op.operands[0]) == type(op.results[0]) ? std::optional(op.operands[0])
                                                       : std::nullopt;
  }

  void convert_number(Op& op) {
    const ir::Type to = type(op.results[0]);
    const auto number = numbers_.find(op.operands[0]);
    if (to.rank() > 0 || number == numbers_.end() || is_half(to.dtype) || is_complex(to.dtype))
      return;
    // Backends differ on floats that an integer cannot hold.
    if (!is_float(to.dtype) && std::holds_alternative<double>(number->second)) return;
    ir::Module scratch;
    ir::Builder builder(scratch);
    constant(builder, to, number->second);
    op.name = "stablehlo.constant";
    op.operands.clear();
    op.attributes = std::move(scratch.main.body.ops.at(0).attributes);
  }

  void join_transposes(Op& op) {
    ir::Dims order = get(op.attributes, "permutation").as<ir::DenseArray>().values;
    if (const Op* const inner = producer(op.operands[0], "transpose")) {
      order = ir::pick(get(inner->attributes, "permutation").as<ir::DenseArray>().values, order);
      op.operands = inner->operands;
      op.attributes = {{"permutation", ir::dense_array(order)}};
    }
    std::erase_if(order, [&](std::int64_t dim) { return type(op.operands[0]).shape[dim] == 1; });
    if (!std::ranges::is_sorted(order)) return;
    op.name = "stablehlo.reshape";
    op.attributes.clear();
  }

  /// Adding 0.0 would change -0.0, and a complex product with 1 would change an infinity.
  [[nodiscard]] std::optional<ValueId> untouched_operand(const Op& op) const {
    const DType dtype = type(op.results[0]).dtype;
    const bool scales = is(op, "multiply") || is(op, "divide");
    if (is_complex(dtype) || (!scales && is_float(dtype))) return std::nullopt;
    const auto is_neutral = [&](ValueId value) {
      const auto found = numbers_.find(value);
      return found != numbers_.end() && ir::number_as<double>(found->second) == (scales ? 1 : 0);
    };
    if (is_neutral(op.operands[1])) return op.operands[0];
    const bool commutes = is(op, "add") || is(op, "multiply");
    return commutes && is_neutral(op.operands[0]) ? std::optional(op.operands[1]) : std::nullopt;
  }

  void compute_before_reshapes(Op& op) {
    const Op* const left = producer(op.operands[0], "reshape");
    const Op* const right = producer(op.operands[1], "reshape");
    if (left == nullptr || right == nullptr || type(left->operands[0]) != type(right->operands[0]))
      return;
    Op early = op;
    early.operands = {left->operands[0], right->operands[0]};
    const ValueId result = function_.add_value(type(left->operands[0]));
    early.results = {result};
    add(std::move(early));
    op.name = "stablehlo.reshape";
    op.operands = {current(result)};
  }

  void note_number(const Op& op) {
    if (const auto number = scalar_in(function_, op)) numbers_[op.results[0]] = *number;
    const auto found = op.operands.empty() ? numbers_.end() : numbers_.find(op.operands[0]);
    if (found == numbers_.end()) return;
    const bool stays_one = is(op, "convert") && is_half(type(op.results[0]).dtype) &&
                           ir::number_as<double>(found->second) == 1;
    if (stays_one || is(op, "broadcast_in_dim") || is(op, "reshape"))
      numbers_.emplace(op.results[0], found->second);
  }

  /// Equal for ops that give equal values. `inner` numbers the values of its regions.
  [[nodiscard]] std::string key_of(const Op& op, std::map<ValueId, size_t>& inner) const {
    const auto list = [&](const std::vector<ValueId>& values) {
      std::string text = "(";
      for (const ValueId value : values) {
        const auto found = inner.find(value);
        text += found != inner.end() ? '#' + std::to_string(found->second)
                                     : '%' + std::to_string(value);
      }
      return text + ')';
    };
    const auto define = [&](const std::vector<ValueId>& values) {
      std::string text;
      for (const ValueId value : values) {
        inner.emplace(value, inner.size());
        text += to_string(type(value));
      }
      return text;
    };
    std::string key = op.name + list(op.operands) + to_string(op.attributes);
    if (op.composite) key += op.composite->decomposition;
    for (const ir::Block& region : op.regions) {
      key += '{' + define(region.arguments);
      for (const Op& each : region.ops) key += key_of(each, inner);
      key += list(region.results);
    }
    return key + define(op.results);
  }

  [[nodiscard]] std::string key_of(const Op& op) const {
    std::map<ValueId, size_t> inner;
    return key_of(op, inner);
  }

  [[nodiscard]] const ir::Type& type(ValueId value) const { return function_.types[value]; }

  [[nodiscard]] ValueId current(ValueId value) const {
    const auto found = replaced_.find(value);
    return found != replaced_.end() ? found->second : value;
  }

  /// Valid until the next op is added.
  [[nodiscard]] const Op* producer(ValueId value, std::string_view name) const {
    const auto found = producers_.find(value);
    return found != producers_.end() && is(ops_[found->second], name) ? &ops_[found->second]
                                                                      : nullptr;
  }

  ir::Function& function_;
  std::vector<Op> ops_;
  std::unordered_map<ValueId, size_t> producers_;
  std::unordered_map<ValueId, ValueId> replaced_;
  /// For the values whose elements are all one number.
  std::unordered_map<ValueId, ir::Number> numbers_;
  std::unordered_map<std::string, std::vector<ValueId>> known_;
};

}  // namespace

void simplify(ir::Module& module) {
  for (ir::Function* function : module.functions()) Simplifier(*function).run(function->body);
}

}  // namespace wholeop::compiler
