#include "compiler/foreign/unrolling.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "compiler/constants.h"

namespace wholeop::compiler {
namespace {

using ir::Op;
using ir::ValueId;
using Renaming = std::map<ValueId, ValueId>;

constexpr std::int64_t kMostNewOps = 500'000;

void rename(std::vector<ValueId>& values, const Renaming& renaming) {
  for (ValueId& value : values) {
    if (const auto found = renaming.find(value); found != renaming.end()) value = found->second;
  }
}

const Op* producer_in(const ir::Block& block, ValueId value, std::string_view name) {
  const auto found = std::ranges::find(block.ops, std::vector{value}, &Op::results);
  return found != block.ops.end() && found->name == name ? &*found : nullptr;
}

class Unroller {
 public:
  Unroller(ir::Function& function, std::int64_t& budget) : function_(function), budget_(budget) {}

  void run(ir::Block& block) {
    for (Op& op : std::exchange(block.ops, {})) {
      rename(op.operands, results_);
      for (ir::Block& region : op.regions) run(region);
      note_number(op);
      if (const auto turns = turns_of(op); turns && can_afford(op.regions[1], *turns)) {
        write_out(op, *turns, block);
      } else {
        block.ops.push_back(std::move(op));
      }
    }
    rename(block.results, results_);
  }

 private:
  /// It takes only those that are too small for a counter to overflow.
  void note_number(const Op& op) {
    constexpr std::int64_t kLargest = 1'000'000'000;
    const std::optional<ir::Number> number = scalar_in(function_, op);
    if (!number) return;
    const ir::DType dtype = function_.types[op.results[0]].dtype;
    if (dtype != ir::DType::I32 && dtype != ir::DType::I64) return;
    const auto whole = std::get<std::int64_t>(*number);
    if (-kLargest < whole && whole < kLargest) numbers_[op.results[0]] = whole;
  }

  [[nodiscard]] std::optional<std::int64_t> number_at(ValueId value) const {
    const auto found = numbers_.find(value);
    return found != numbers_.end() ? std::optional(found->second) : std::nullopt;
  }

  /// For a loop of the form `for (i = first; i < end; i = i + step)`.
  [[nodiscard]] std::optional<std::int64_t> turns_of(const Op& loop) const {
    if (loop.name != "stablehlo.while") return std::nullopt;
    const ir::Block& test = loop.regions.at(0);
    const ir::Block& body = loop.regions.at(1);
    const Op* const comparison = producer_in(test, test.results.at(0), "stablehlo.compare");
    const auto is_other = [&](const Op& op) {
      return &op != comparison && op.name != "stablehlo.constant";
    };
    if (comparison == nullptr || std::ranges::any_of(test.ops, is_other) ||
        !to_string(get(comparison->attributes, "comparison_direction")).ends_with(" LT>"))
      return std::nullopt;
    const size_t place =
        std::ranges::find(test.arguments, comparison->operands[0]) - test.arguments.begin();
    if (place == test.arguments.size()) return std::nullopt;
    const Op* const sum = producer_in(body, body.results.at(place), "stablehlo.add");
    if (sum == nullptr || sum->operands[0] != body.arguments.at(place)) return std::nullopt;
    const auto first = number_at(loop.operands.at(place));
    const auto end = number_at(comparison->operands[1]);
    const auto step = number_at(sum->operands[1]);
    if (!first || !end || !step || *step <= 0) return std::nullopt;
    return std::max<std::int64_t>((*end - *first + *step - 1) / *step, 0);
  }

  bool can_afford(const ir::Block& body, std::int64_t turns) {
    std::int64_t ops = 0;
    for_each_op(body, [&](const Op&) { ops += turns; });
    if (ops > budget_) return false;
    budget_ -= ops;
    return true;
  }

  void write_out(const Op& loop, std::int64_t turns, ir::Block& block) {
    const ir::Block& body = loop.regions[1];
    std::vector<ValueId> state = loop.operands;
    for (std::int64_t turn = 0; turn < turns; ++turn) {
      Renaming copies;
      for (size_t i = 0; i < state.size(); ++i) copies[body.arguments[i]] = state[i];
      for (const Op& op : body.ops) refresh(block.ops.emplace_back(op), copies);
      state = body.results;
      rename(state, copies);
    }
    for (size_t i = 0; i < state.size(); ++i) results_[loop.results[i]] = state[i];
  }

  /// Gives a copy of an op values of its own.
  void refresh(Op& op, Renaming& copies) {
    rename(op.operands, copies);
    for (ir::Block& region : op.regions) {
      refresh(region.arguments, copies);
      for (Op& inner : region.ops) refresh(inner, copies);
      rename(region.results, copies);
    }
    refresh(op.results, copies);
  }

  void refresh(std::vector<ValueId>& values, Renaming& copies) {
    for (ValueId& value : values) {
      const ValueId old = std::exchange(value, function_.add_value(function_.types[value]));
      if (function_.foreign_types.contains(old))
        function_.foreign_types[value] = function_.foreign_types.at(old);
      copies[old] = value;
    }
  }

  ir::Function& function_;
  std::int64_t& budget_;
  std::map<ValueId, std::int64_t> numbers_;
  /// What stands for each result of a loop that is gone.
  Renaming results_;
};

}  // namespace

void unroll_loops(ParsedModule& parsed) {
  std::int64_t budget = kMostNewOps;
  for (ir::Function* function : parsed.entries()) Unroller(*function, budget).run(function->body);
}

}  // namespace wholeop::compiler
