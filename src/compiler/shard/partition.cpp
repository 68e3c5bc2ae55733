#include "compiler/shard/partition.h"

#include <algorithm>
#include <map>
#include <utility>

#include "compiler/lower/clean_up.h"
#include "compiler/lower/decompose.h"
#include "compiler/shard/shard_plan.h"
#include "ir/stablehlo.h"

namespace wholeop::compiler {
namespace {

using ir::Op;
using ir::ValueId;
using Shardings = std::map<ValueId, ir::ShardingRef>;

constexpr const char* kCannotSplit = "it is sharded along a dimension that its kernel needs whole";

void decompose_all(ir::Module& module) {
  decompose(module, module.main, [](const Op&, size_t, const ir::Function&) { return true; });
  clean_up(module);
}

/// Closes the module's own shardings, and gives those around each composite. To learn them, they
/// become results of a copy.
Shardings propagate(ir::Module& module, const Destination& destination) {
  ir::Distribution& distribution = module.distribution;
  const ir::Function& main = module.main;
  for (size_t i = 0; i < distribution.arguments.size(); ++i) {
    if (distribution.arguments[i] != nullptr) continue;
    distribution.arguments[i] =
        replicated(*distribution.mesh, main.types[main.body.arguments[i]].rank());
  }
  Shardings found;
  for (const Op& op : main.body.ops) {
    if (!op.composite) continue;
    for (const ValueId value : op.operands) found[value] = nullptr;
    for (const ValueId value : op.results) found[value] = nullptr;
  }

  ir::Module probe = module;
  probe.main.donations.clear();
  for (const auto& [value, open] : found) {
    probe.main.body.results.push_back(value);
    probe.distribution.results.push_back(open);
  }
  decompose_all(probe);
  const std::vector<ir::ShardingRef> results = destination.propagate(probe);
  size_t next = 0;
  for (ir::ShardingRef& result : distribution.results) result = results.at(next++);
  for (auto& [value, sharding] : found) sharding = results.at(next++);
  return found;
}

class Partitioner {
 public:
  Partitioner(ir::Function& main, const ir::Mesh& mesh, Shardings shardings)
      : main_(main), mesh_(mesh), shardings_(std::move(shardings)) {
    for (const Op& op : main.body.ops) {
      if (op.name == "stablehlo.transpose") transposes_[op.results[0]] = op;
    }
  }

  [[nodiscard]] std::optional<ShardPlan> plan(const Op& op, const ops::Splits& splits) const {
    std::vector<ShardedTensor> tensors;
    const auto add = [&](const std::vector<ValueId>& values, const std::vector<ir::Dims>& factors) {
      for (size_t i = 0; i < values.size(); ++i)
        tensors.push_back({main_.types[values[i]].shape, factors[i], shardings_.at(values[i])});
    };
    add(op.results, splits.results);
    add(op.operands, splits.operands);
    return ShardPlan::make(mesh_, tensors);
  }

  /// A manual computation whose block has the composite on local types.
  Op on_shards(const Op& op, const ops::Splits& splits, const ShardPlan& plan) {
    Op manual{.name = "sdy.manual_computation", .results = op.results, .origin = op.origin};
    ir::Block& block = manual.regions.emplace_back(ir::Block{.terminator = "sdy.return"});
    Op inner{.name = op.name, .composite = op.composite, .origin = op.origin};
    std::vector<ir::ShardingRef> taken;
    const auto take = [&](ValueId value, const ir::Dims& factors) {
      manual.operands.push_back(value);
      taken.push_back(plan.sharding(factors));
      return block.arguments.emplace_back(local(value, taken.back()));
    };
    for (size_t i = 0; i < op.operands.size(); ++i) {
      // XLA would replace an empty argument, and the Shardy of jaxlib 0.11 crashes on what is left.
      if (main_.types[op.operands[i]].elements() == 0) {
        const ValueId empty = local(op.operands[i], plan.sharding(splits.operands[i]));
        const ir::Verbatim value{"dense<> : " + to_string(main_.types[empty])};
        block.ops.push_back({"stablehlo.constant", {}, {empty}, {{"value", value}}});
        inner.operands.push_back(empty);
        continue;
      }
      const auto found = transposes_.find(op.operands[i]);
      if (found == transposes_.end()) {
        inner.operands.push_back(take(op.operands[i], splits.operands[i]));
        continue;
      }
      // Inside, the kernel can read through it.
      Op& transpose = block.ops.emplace_back(found->second);
      const auto& order = get(transpose.attributes, "permutation").as<ir::DenseArray>().values;
      transpose.operands = {
          take(transpose.operands[0], ir::pick(splits.operands[i], ir::inverse(order)))};
      transpose.results = {local(op.operands[i], plan.sharding(splits.operands[i]))};
      inner.operands.push_back(transpose.results[0]);
    }
    std::vector<ir::ShardingRef> given;
    for (size_t i = 0; i < op.results.size(); ++i) {
      given.push_back(plan.sharding(splits.results[i]));
      inner.results.push_back(local(op.results[i], given.back()));
    }
    block.results = inner.results;
    block.ops.push_back(std::move(inner));
    manual.attributes = {{"in_shardings", shardings_attribute(taken)},
                         {"out_shardings", shardings_attribute(given)},
                         {"manual_axes", all_axes_attribute(mesh_)}};
    return manual;
  }

  void sum_partial_results(Op& manual, const ops::Splits& splits, const ShardPlan& plan) {
    ir::Block& block = manual.regions[0];
    for (size_t i = 0; i < block.results.size(); ++i) {
      const ir::Type type = main_.types[block.results[i]];
      const ir::Dims axes = plan.summed_axes(splits.results[i]);
      if (axes.empty() || type.elements() == 0) continue;
      const auto scalar = [&] { return main_.add_value({type.dtype, {}}); };
      ir::Block sum{.arguments = {scalar(), scalar()}, .results = {scalar()}};
      sum.ops.push_back({"stablehlo.add", sum.arguments, sum.results});
      const ir::Verbatim channel{
          "#stablehlo.channel_handle<handle = " + std::to_string(++channels_) + ", type = 1>"};
      block.ops.push_back(
          {.name = "stablehlo.all_reduce",
           .operands = {block.results[i]},
           .results = {main_.add_value(type)},
           .attributes = {{"replica_groups", ir::groups_attribute(mesh_.groups(axes))},
                          {"channel_handle", channel},
                          {"use_global_device_ids", ir::Verbatim{"unit"}}},
           .regions = {std::move(sum)},
           .origin = manual.origin});
      block.results[i] = block.ops.back().results[0];
    }
  }

 private:
  ValueId local(ValueId whole, ir::ShardingRef sharding) {
    return main_.add_value(sharding->local(main_.types[whole]));
  }

  ir::Function& main_;
  const ir::Mesh& mesh_;
  Shardings shardings_;
  /// By result.
  std::map<ValueId, Op> transposes_;
  std::int64_t channels_ = 0;
};

}  // namespace

void partition(ir::Module& module, const std::function<Offer(const Op&)>& offer,
               const std::function<ops::Splits(const Op&)>& splits, const Destination& destination,
               Selected& selected) {
  ir::Function& main = module.main;
  ir::Distribution& distribution = module.distribution;
  const std::vector<ir::ShardingRef> asked = distribution.results;
  Partitioner partitioner(main, *distribution.mesh, propagate(module, destination));
  for (Op& op : main.body.ops) {
    if (!op.composite) continue;
    const ops::Splits allowed = splits(op);
    const std::optional<ShardPlan> plan = partitioner.plan(op, allowed);
    const bool has_kernel =
        std::ranges::count(destination.kernels, op.composite->name, &ir::Kernel::composite) > 0;
    if (!has_kernel || !plan) {
      selected.uses.push_back(use_of(main, op, Fate::Kept, has_kernel ? kCannotSplit : kNoKernel));
      continue;
    }
    Op manual = partitioner.on_shards(op, allowed, *plan);
    select_kernels(main, manual.regions[0], offer, destination, selected);
    if (selected.uses.back().fate != Fate::Kernel) continue;
    partitioner.sum_partial_results(manual, allowed, *plan);
    op = std::move(manual);
    // Shardy can lose track in a decomposition, and would then gather what the kernel gives.
    for (size_t i = 0; i < asked.size(); ++i) {
      const auto given = std::ranges::find(op.results, main.body.results[i]);
      if (given != op.results.end() && asked[i] == nullptr && !is_split(distribution.results[i]))
        distribution.results[i] = plan->sharding(allowed.results[given - op.results.begin()]);
    }
  }
  decompose_all(module);
  std::erase_if(module.main.donations, [&](const auto& donation) {
    return distribution.arguments[donation.first] != distribution.results[donation.second];
  });
}

}  // namespace wholeop::compiler
