#include "targets/cpu/interpreter/interpreter.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "compiler/finish.h"
#include "targets/cpu/interpreter/forecast.h"
#include "targets/cpu/interpreter/pairs.h"
#include "targets/cpu/interpreter/program.h"

namespace wholeop::interpreter {
namespace {

using compiler::Graph;
using compiler::Treatment;

double size_of(const ir::Type& type) {
  return static_cast<double>(type.elements()) * static_cast<double>(byte_width(type.dtype));
}

Step step_for(const ops::Call& call, bool may_use_kernel) {
  Step step = may_use_kernel ? kernel_step(call) : Step();
  if (step.run) return step;
  std::string declined = std::move(step.declined);
  for (const auto make : {tiny_step, moving_step, padding_step, formula_step, small_product_step,
                          small_reduction_step, small_lookup_step, small_loss_step, row_sums_step,
                          bags_step, sampling_step, ctc_step, original_step, decomposed_step}) {
    step = make(call);
    if (step.run) break;
  }
  step.declined = std::move(declined);
  return step;
}

/// Its step is empty if only XLA can run the call.
const std::shared_ptr<Prepared>& prepared_for(const ops::CallRef& call, bool may_use_kernel) {
  constexpr size_t kMostCalls = 8192;
  static auto& known =
      *new std::unordered_map<const ops::Call*, std::array<std::shared_ptr<Prepared>, 2>>;
  if (known.size() >= kMostCalls) known.clear();
  std::shared_ptr<Prepared>& prepared = known[call.get()].at(may_use_kernel ? 1 : 0);
  if (prepared) return prepared;
  prepared = std::make_shared<Prepared>(call, step_for(*call, may_use_kernel));
  for (const ops::Operand& operand : call->operands) prepared->bytes += size_of(operand.type);
  for (const ops::Result& result : call->results) prepared->bytes += size_of(result.type);
  return prepared;
}

/// Other processes, a mesh and users' kernels are XLA's to deal with.
bool needs_xla(const Graph& graph, const compiler::Destination& destination) {
  if (graph.mesh != nullptr || destination.compares) return true;
  const auto is_collective = [](const Graph::Node& node) {
    return node.call->entry->traits.collective;
  };
  const auto may_be_used = [&](const ir::Kernel& kernel) {
    return kernel.is_users && std::ranges::any_of(graph.nodes, [&](const Graph::Node& node) {
             return node.treatment == Treatment::Kernel &&
                    node.call->entry->composite_name() == kernel.composite;
           });
  };
  return std::ranges::any_of(graph.nodes, is_collective) ||
         std::ranges::any_of(destination.kernels, may_be_used);
}

compiler::Use use_of(const Prepared& prepared, Treatment treatment) {
  const bool has_kernel = prepared.step.kind == Step::Kind::Kernel;
  std::string reason = treatment == Treatment::Keep ? compiler::kLeftOut : prepared.step.declined;
  if (reason.empty() && !has_kernel) reason = compiler::kNoKernel;
  return {.name = prepared.call->entry->name,
          .fate = has_kernel ? compiler::Fate::Kernel : compiler::Fate::Kept,
          .reason = std::move(reason)};
}

class Assembler {
 public:
  /// Numbers from `literals` on among the graph's values are fixed.
  Assembler(const Graph& graph, size_t literals, compiler::Interpreted& made)
      : graph_(graph), literals_(literals), made_(made), values_(graph.values.size()) {}

  /// Gives false if a node needs XLA.
  bool run(const Preparer& prepare) {
    program_->instructions.reserve(graph_.nodes.size());
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      if (!add_instruction(i, prepare)) return false;
    }
    if (!add_outputs()) return false;
    place_inputs();
    link();
    count_outcomes();
    made_.forecast = forecast(graph_, *program_);
    made_.program = std::move(program_);
    return true;
  }

 private:
  struct Value {
    /// Null until an instruction gives or reads it.
    const ir::Type* type = nullptr;
    /// The order that a view of it wants.
    const ir::Dims* order = nullptr;
    double bytes = 0;
    std::uint32_t slot = 0;
    std::uint32_t reads_left = 0;
    bool is_input = false;
  };

  bool add_instruction(size_t index, const Preparer& prepare) {
    const Graph::Node& node = graph_.nodes[index];
    const std::shared_ptr<Prepared> prepared = prepare(node);
    if (!prepared->step.run) return false;
    if (node.checked_at != nullptr) {
      const Checker& checker = prepared->checker
                                   ? *prepared->checker
                                   : prepared->checker.emplace(checker_for(*node.call));
      if (!checker.run) return false;
      for (const ops::Check& check : checker.checks) made_.checks.push_back({index, check});
      program_->flags.shape[0] = 2 * std::ssize(made_.checks);
    }
    for (size_t i = 0; i < node.operands.size(); ++i) {
      Value& value = values_[node.operands[i]];
      ++value.reads_left;
      if (value.type == nullptr)
        value = {.type = &node.call->operands[i].type, .reads_left = 1, .is_input = true};
    }
    if (!prepared->step.base_order.empty())
      values_[node.operands[0]].order = &prepared->step.base_order;
    for (size_t i = 0; i < node.results.size(); ++i)
      values_[node.results[i]].type = &node.call->results[i].type;
    program_->instructions.push_back(
        {.prepared = prepared, .is_checked = node.checked_at != nullptr});
    return true;
  }

  /// Gives false if one is an input that no op reads.
  bool add_outputs() {
    for (const size_t output : graph_.outputs) {
      ++values_[output].reads_left;
      program_->outputs.push_back(values_[output].type);
    }
    return std::ranges::count(program_->outputs, nullptr) == 0;
  }

  void place_inputs() {
    std::vector<size_t> scalars;
    for (size_t i = 0; i < values_.size(); ++i) {
      if (!values_[i].is_input) continue;
      if (graph_.values[i].number) {
        scalars.push_back(i);
        continue;
      }
      values_[i].slot = program_->slots++;
      made_.arguments.push_back(i);
      program_->arguments.push_back({values_[i].type, graph_.donations.contains(i)});
    }
    for (const size_t index : scalars) {
      values_[index].slot = program_->slots++;
      program_->scalar_dtypes.push_back(values_[index].type->dtype);
      if (index < literals_) {
        made_.numbers.push_back(index);
      } else {
        program_->literals.push_back(graph_.values[index].number.value_or(false));
      }
    }
  }

  void link() {
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      const Graph::Node& node = graph_.nodes[i];
      Program::Instruction& instruction = program_->instructions[i];
      const Prepared& prepared = *instruction.prepared;
      const bool is_view = prepared.step.kind == Step::Kind::View;
      // One op may widen or copy each of its operands and results.
      program_->peak =
          std::max(program_->peak, living_ + 2 * prepared.bytes + prepared.step.working_bytes);
      if (prepared.step.kind == Step::Kind::Kernel) instruction.wishes = wishes_for(node);
      // A view keeps its base alive.
      const double kept = is_view && !node.operands.empty() ? values_[node.operands[0]].bytes : 0;
      for (const size_t operand : node.operands) read(values_[operand]);
      for (const size_t result : node.results) give(values_[result], kept);
    }
    double copied = 0;
    for (const size_t output : graph_.outputs) copied += values_[output].bytes;
    program_->peak = std::max(program_->peak, living_ + copied);
    for (const size_t output : graph_.outputs) read(values_[output]);
  }

  void read(Value& value) {
    const bool is_last = --value.reads_left == 0;
    program_->links.push_back({value.slot, is_last});
    if (!is_last) return;
    free_slots_.push_back(value.slot);
    living_ -= value.bytes;
  }

  void give(Value& value, double least_bytes) {
    if (value.reads_left > 0) {
      if (free_slots_.empty()) free_slots_.push_back(program_->slots++);
      value.slot = free_slots_.back();
      free_slots_.pop_back();
      value.bytes = std::max(size_of(*value.type), least_bytes);
      living_ += value.bytes;
    }
    program_->links.push_back({value.slot, value.reads_left == 0});
  }

  [[nodiscard]] std::unique_ptr<Wishes> wishes_for(const Graph::Node& node) const {
    const auto has_wish = [&](size_t result) {
      return values_[result].order != nullptr || values_[result].reads_left == 0;
    };
    if (std::ranges::none_of(node.results, has_wish)) return nullptr;
    auto wishes = std::make_unique<Wishes>();
    for (const size_t result : node.results) {
      const Value& value = values_[result];
      if (value.reads_left == 0) wishes->unread.push_back(std::ssize(wishes->orders));
      wishes->orders.push_back(value.order != nullptr ? *value.order : ir::Dims());
    }
    return wishes;
  }

  void count_outcomes() {
    std::unordered_map<const Prepared*, std::pair<std::int64_t, Treatment>> counts;
    for (size_t i = 0; i < graph_.nodes.size(); ++i) {
      if (graph_.nodes[i].treatment == Treatment::Inline) continue;
      auto& [count, treatment] = counts[program_->instructions[i].prepared.get()];
      ++count;
      treatment = graph_.nodes[i].treatment;
    }
    for (const auto& instruction : program_->instructions) {
      const auto first = counts.extract(instruction.prepared.get());
      if (first.empty()) continue;
      made_.outcomes.add(use_of(*first.key(), first.mapped().second), first.mapped().first);
    }
  }

  const Graph& graph_;
  size_t literals_;
  compiler::Interpreted& made_;
  std::shared_ptr<Program> program_ = std::make_shared<Program>();
  std::vector<Value> values_;
  std::vector<std::uint32_t> free_slots_;
  double living_ = 0;
};

}  // namespace

bool has_factors_of_one(const ops::Call& call, std::initializer_list<const char*> names) {
  return std::ranges::all_of(names, [&](const char* name) {
    const ir::Attribute* const value = ir::find(call.attributes, name);
    return value == nullptr || (value->as_if<ir::List>() == nullptr && value->number() == 1);
  });
}

std::unique_ptr<compiler::Interpreted> prepare(const Graph& graph,
                                               const compiler::Destination& destination) {
  auto made = std::make_unique<compiler::Interpreted>();
  std::optional<compiler::Expanded> expanded;
  if (std::ranges::any_of(graph.nodes, [](const Graph::Node& node) {
        return node.call->body && node.call->entry->is_users();
      })) {
    std::vector<compiler::Use> uses;
    expanded = expand_for(graph, destination, uses);
    for (const compiler::Use& use : uses) made->outcomes.add(use);
  }
  const Graph& plain = expanded ? expanded->graph : graph;
  if (needs_xla(plain, destination)) return nullptr;
  std::optional<Joined> joined;
  const bool has_kernels = destination.target().is_host();
  const Preparer preparer = [&](const Graph::Node& node) {
    if (joined && joined->prepared.contains(node.call.get()))
      return joined->prepared.at(node.call.get());
    return prepared_for(node.call, has_kernels && node.treatment == Treatment::Kernel);
  };
  joined = join_pairs(plain, preparer);
  if (!Assembler(joined ? joined->graph : plain, graph.values.size(), *made).run(preparer))
    return nullptr;
  for (size_t i = 0; joined && i < joined->readers.size(); ++i) {
    const Graph::Node& reader = plain.nodes[joined->readers[i]];
    if (reader.treatment != Treatment::Inline)
      made->outcomes.add(use_of(*preparer(reader), reader.treatment));
  }
  for (compiler::NodeCheck& check : made->checks) {
    if (joined) check.node = joined->sources[check.node];
    if (expanded) check.node = expanded->sources[check.node];
  }
  return made;
}

}  // namespace wholeop::interpreter
