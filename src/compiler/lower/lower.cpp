#include "compiler/lower/lower.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "compiler/lower/clean_up.h"
#include "compiler/lower/decompose.h"
#include "compiler/lower/simplify.h"
#include "compiler/lower/user_composites.h"
#include "ops/emit.h"

namespace wholeop::compiler {
namespace {

class Lowering {
 public:
  /// With no target, it makes the module that is the same for all.
  Lowering(const Graph& graph, Lowered& lowered, const targets::Target* target, bool has_barriers)
      : graph_(graph),
        lowered_(lowered),
        is_for_kernels_(target != nullptr),
        has_barriers_(has_barriers),
        builder_(lowered.module, target != nullptr ? graph.mesh : nullptr),
        values_(graph.values.size()) {
    builder_.relaxes_convolutions = target != nullptr && target->relaxes_convolutions;
    if (target != nullptr && target->packs_scalars) pack_scalars();
  }

  void run() {
    for (const size_t input : graph_.inputs) value(input);
    for (size_t i = 0; i < graph_.nodes.size(); ++i) lower_node(i);
    ir::Values results;
    for (const size_t output : graph_.outputs) results.push_back(value(output));
    if (!flags_.empty()) results.push_back(concatenate(flags_, 0));
    builder_.set_results(results);
    if (graph_.mesh != nullptr) annotate(lowered_.module.distribution, results.size());

    for (size_t i = 0; i < lowered_.arguments.size(); ++i) {
      const auto donation = graph_.donations.find(lowered_.arguments[i]);
      if (donation != graph_.donations.end()) lowered_.module.main.donations[i] = donation->second;
    }
  }

 private:
  void pack_scalars() {
    std::vector<size_t>& packed = lowered_.packed;
    for (size_t id = 0; id < graph_.values.size(); ++id) {
      if (graph_.values[id].number && graph_.values[id].varies) packed.push_back(id);
    }
    if (packed.empty()) return;
    lowered_.arguments.push_back(kPackedScalars);
    pack_ = builder_.add_argument({ir::DType::U32, {std::ssize(packed), 2}});
  }

  [[nodiscard]] ir::Value unpacked(size_t id) const {
    const std::int64_t row =
        std::ranges::lower_bound(lowered_.packed, id) - lowered_.packed.begin();
    const auto half = [&](std::int64_t i) {
      return reshape(slice(pack_, {row, i}, {row + 1, i + 1}, {1, 1}), {});
    };
    const ir::DType dtype = graph_.values[id].type->dtype;
    if (dtype == ir::DType::Bool) return not_equal(half(0), 0);
    if (dtype == ir::DType::F32) return bitcast(half(0), dtype);
    const ir::Value high = binary("shift_left", convert(half(1), ir::DType::U64), 32);
    return bitcast(high | convert(half(0), ir::DType::U64), dtype);
  }

  [[nodiscard]] ir::ShardingRef sharding_of(size_t id) const {
    if (id == kPackedScalars) return nullptr;
    const ir::ShardingRef given = graph_.values[id].sharding;
    if (given == nullptr || graph_.mesh == nullptr) return nullptr;
    return given->mesh == *graph_.mesh ? given : replicated(*graph_.mesh, std::ssize(given->axes));
  }

  void annotate(ir::Distribution& distribution, size_t results) const {
    distribution.mesh = graph_.mesh;
    for (const size_t id : lowered_.arguments) distribution.arguments.push_back(sharding_of(id));
    for (const size_t id : graph_.outputs) distribution.results.push_back(sharding_of(id));
    distribution.results.resize(results, replicated(*graph_.mesh, 1));
  }

  ir::Value constrained(ir::Value x, ir::ShardingRef sharding) {
    if (sharding == nullptr) return x;
    return builder_.emit(ir::kShardingConstraint, {x}, x.type(),
                         {{"sharding", sharding_attribute(sharding)}});
  }

  void lower_node(size_t index) {
    const Graph::Node& node = graph_.nodes[index];
    builder_.set_origin(index);
    ir::Values operands;
    std::map<size_t, ir::Number> constants;
    for (const size_t id : node.operands) {
      const Graph::Value& operand = graph_.values[id];
      if (operand.number && !operand.varies) constants[operands.size()] = *operand.number;
      operands.push_back(node.stage == Stage::Recomputation ? delayed(id) : value(id));
    }
    if (node.checked_at != nullptr) {
      for (auto& [check, flag] : ops::emit_checks(builder_, *node.call, operands)) {
        flags_.push_back(flag);
        lowered_.checks.push_back({index, std::move(check)});
      }
    }
    ir::Values results;
    if (node.call->entry->is_users()) {
      results = emit_user_composite(builder_, graph_, node, operands);
    } else if (is_for_kernels_ && node.treatment == Treatment::Kernel) {
      const auto splittable = graph_.mesh != nullptr ? splits_of(*node.call).emit : nullptr;
      results =
          (splittable != nullptr ? splittable : ops::emit_whole)(builder_, *node.call, operands);
    } else {
      results = emit(builder_, *node.call, operands, std::move(constants));
    }
    for (size_t i = 0; i < results.size(); ++i)
      values_[node.results[i]] = constrained(results[i], sharding_of(node.results[i]));
    if (has_barriers_) follow_stage(node);
    if (node.call->entry->traits.collective) {
      lowered_.module.distribution.replicas =
          get(node.call->attributes, "replicas").as<std::int64_t>();
    }
  }

  void follow_stage(const Graph::Node& node) {
    if (node.stage == Stage::Recomputation) {
      for (const size_t id : node.results) delayed_[id] = values_[id];
    } else if (node.stage == Stage::Backward && reads_tensor(node)) {
      last_gradient_ = values_[node.results.front()];
      delayed_.clear();
    }
  }

  [[nodiscard]] bool reads_tensor(const Graph::Node& node) const {
    return std::ranges::any_of(node.operands, [&](size_t id) { return !graph_.values[id].number; });
  }

  /// The value, but only once the backward pass has come this far.
  ir::Value delayed(size_t id) {
    const ir::Value x = value(id);
    if (last_gradient_.builder == nullptr || graph_.values[id].number) return x;
    const auto [found, is_new] = delayed_.try_emplace(id);
    if (is_new) {
      found->second = builder_.emit_many("optimization_barrier", {x, last_gradient_},
                                         {x.type(), last_gradient_.type()})[0];
    }
    return found->second;
  }

  /// Inputs and scalars enter the function where they are first used.
  ir::Value value(size_t id) {
    ir::Value& known = values_[id];
    if (known.builder != nullptr) return known;
    const Graph::Value& leaf = graph_.values[id];
    if (leaf.number && !leaf.varies) return known = constant(builder_, *leaf.type, *leaf.number);
    if (leaf.number && !lowered_.packed.empty()) return known = unpacked(id);
    lowered_.arguments.push_back(id);
    return known = builder_.add_argument(*leaf.type);
  }

  const Graph& graph_;
  Lowered& lowered_;
  bool is_for_kernels_;
  bool has_barriers_;
  ir::Builder builder_;
  ir::Values values_;
  ir::Values flags_;
  ir::Value pack_;
  ir::Value last_gradient_;
  /// What the recomputation that follows `last_gradient_` has read or made.
  std::map<size_t, ir::Value> delayed_;
};

Lowered lower_as(const Graph& graph, const targets::Target* target, bool has_barriers) {
  Lowered lowered;
  Lowering(graph, lowered, target, has_barriers).run();
  decompose(lowered.module, lowered.module.main,
            [&](const ir::Op&, size_t origin, const ir::Function&) {
              return graph.nodes[origin].treatment == Treatment::Inline;
            });
  clean_up(lowered.module);
  return lowered;
}

template <typename T>
std::uint64_t bits_as(const ir::Number& number) {
  const T value = ir::number_as<T>(number);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

}  // namespace

std::uint64_t bits_of(const ir::Number& number, ir::DType dtype) {
  if (dtype == ir::DType::F32) return bits_as<float>(number);
  if (dtype == ir::DType::F64) return bits_as<double>(number);
  return dtype == ir::DType::Bool ? bits_as<bool>(number) : bits_as<std::int64_t>(number);
}

Lowered lower(const Graph& graph, bool has_barriers) {
  const auto is_kept = [](const Graph::Node& node) { return node.treatment != Treatment::Inline; };
  const Expanded expanded = expand(graph, is_kept);
  Lowered lowered = lower_as(expanded.graph, nullptr, has_barriers);
  simplify(lowered.module);
  clean_up(lowered.module);
  for (ir::Op& op : lowered.module.main.body.ops) op.origin = expanded.sources[op.origin];
  for (NodeCheck& check : lowered.checks) check.node = expanded.sources[check.node];
  return lowered;
}

Lowered lower_for_kernels(const Graph& graph, const targets::Target& target) {
  return lower_as(graph, &target, target.checkpoints == targets::Checkpoints::Barriers);
}

}  // namespace wholeop::compiler
