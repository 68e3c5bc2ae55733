#include "passes/select_kernels.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "passes/clean_up.h"
#include "passes/custom_call.h"
#include "passes/decompose.h"
#include "passes/hold_tables.h"
#include "passes/views.h"

namespace wholeop::passes {
namespace {

using ir::Op;
using ir::ValueId;

bool contains(const std::vector<std::int64_t>& indices, std::size_t index) {
  return std::ranges::find(indices, static_cast<std::int64_t>(index)) != indices.end();
}

/// Rebuilds the main function's ops in order. A kernel is first called alone. When a later op turns
/// out to be something that it offered to do, the call is made again with that included.
class Selector {
 public:
  Selector(ir::Function& main, const Graph& graph, const std::vector<ir::Kernel>& kernels,
           const std::string& platform)
      : main_(main),
        graph_(graph),
        kernels_(kernels),
        platform_(platform),
        given_(std::move(main.body.ops)),
        readers_(main.types.size()),
        views_(main) {
    main.body.ops.clear();
    for (const Op& op : given_) {
      for (const ValueId operand : op.operands) readers_[operand].push_back(&op);
    }
    for (const ValueId result : main.body.results) readers_[result].push_back(nullptr);
  }

  Outcomes run() && {
    for (const Op& op : given_) {
      if (op.composite ? !select(op) : !absorb_sum(op)) append(op);
    }
    return std::move(outcomes_);
  }

 private:
  /// A composite that a kernel has taken.
  struct Taken {
    const Op* op;
    const ir::Kernel* kernel;
    ir::Signature signature;
    std::size_t position;  ///< Of its custom call.
  };

  [[nodiscard]] const std::string& name_of(const Op& op) const {
    return graph_.nodes[op.origin].call->entry->name;
  }

  bool select(const Op& op) {
    const std::string& name = name_of(op);
    const Graph::Node& node = graph_.nodes[op.origin];
    if (node.call->entry->is_composite()) ++outcomes_.composites[name];
    std::optional<std::string> reason = "the kernels option leaves it out";
    if (node.treatment == Treatment::Kernel)
      reason = absorb_activation(op) ? std::nullopt : replace(op);
    if (reason) {
      outcomes_.declined[name] = std::move(*reason);
      return false;
    }
    ++outcomes_.kernels[name];
    return true;
  }

  /// Gives the reason if no kernel takes the composite.
  std::optional<std::string> replace(const Op& op) {
    const ir::Composite& composite =
        op.composite.value();  // NOLINT(bugprone-unchecked-optional-access)
    std::string reason = "no kernel";
    for (const ir::Kernel& kernel : kernels_) {
      if (kernel.composite != composite.name) continue;
      if (kernel.platform != platform_ || kernel.version != composite.version) {
        reason = "the kernel is for version " + std::to_string(kernel.version) + " on " +
                 kernel.platform;
        continue;
      }
      Taken taken{&op, &kernel, signature_of(op, composite.attributes), main_.body.ops.size()};
      const ir::KernelPlan plan = kernel.plan(taken.signature);
      if (const auto* call = std::get_if<ir::KernelCall>(&plan)) {
        append_call(taken, op, *call);
        if (op.results.size() == 1 && call->ordered_results.empty())
          taken_.emplace(op.results[0], std::move(taken));
        return std::nullopt;
      }
      reason = std::get<ir::Declined>(plan).reason;
    }
    return reason;
  }

  [[nodiscard]] ir::Signature signature_of(const Op& op, const ir::Attributes& attributes) const {
    ir::Signature signature{main_.types_of(op.operands), main_.types_of(op.results), attributes};
    for (const ValueId operand : op.operands)
      signature.placements.push_back(views_.of(operand).placement);
    for (const ValueId result : op.results) {
      const auto& readers = readers_[result];
      const auto transpose = std::ranges::find_if(readers, [](const Op* reader) {
        return reader != nullptr && reader->name == "stablehlo.transpose";
      });
      signature.result_orders.push_back(
          transpose == readers.end()
              ? ir::dims_between(0, main_.types[result].rank())
              : get((*transpose)->attributes, "permutation").as<ir::DenseArray>().values);
    }
    return signature;
  }

  /// `op` has the operands and results that the kernel agreed to.
  Op custom_call(const Taken& taken, Op op, const ir::KernelCall& call) {
    for (std::size_t i = 0; i < op.operands.size(); ++i) {
      const auto overwrites = [&](const ir::KernelCall::Alias& alias) {
        return std::cmp_equal(alias.operand, i);
      };
      const bool is_any_shape =
          views_.is_reshape(op.operands[i]) && std::ranges::none_of(call.aliases, overwrites);
      if (is_any_shape || contains(call.placed_operands, i))
        op.operands[i] = views_.of(op.operands[i]).base;
    }
    make_custom_call(main_, op, taken.kernel->target, call);
    return op;
  }

  void append_call(const Taken& taken, Op op, const ir::KernelCall& call) {
    std::vector<Op> transposes;
    for (const std::int64_t index : call.ordered_results) {
      const ir::Dims& order = taken.signature.result_orders[index];
      const ir::Type type = main_.types[op.results[index]];
      const ValueId ordered = main_.add_value({type.dtype, ir::pick(type.shape, order)});
      transposes.push_back({"stablehlo.transpose",
                            {ordered},
                            {std::exchange(op.results[index], ordered)},
                            {{"permutation", ir::dense_array(ir::inverse(order))}}});
      transposes.back().origin = op.origin;
    }
    append(custom_call(taken, std::move(op), call));
    for (Op& transpose : transposes) append(std::move(transpose));
  }

  /// The call that gave this value, in this or another shape.
  Taken* source_of(ValueId value) {
    const auto found = taken_.find(views_.of(value).base);
    return found != taken_.end() && views_.is_reshape(value) ? &found->second : nullptr;
  }

  bool absorb_activation(const Op& op) {
    if (op.operands.size() != 1 || op.results.size() != 1 ||
        main_.types[op.operands[0]] != main_.types[op.results[0]])
      return false;
    const Taken* taken = source_of(op.operands[0]);
    if (taken == nullptr || !op.composite) return false;
    ir::Signature signature = taken->signature;
    signature.activation = {name_of(op), op.composite->attributes};
    const ir::KernelPlan plan = taken->kernel->plan(signature);
    const auto* call = std::get_if<ir::KernelCall>(&plan);
    if (call == nullptr || !call->takes_activation) return false;

    Op both = *taken->op;
    const ValueId activated = main_.add_value(signature.results[0]);
    both.results.push_back(activated);
    main_.body.ops[taken->position] = custom_call(*taken, std::move(both), *call);
    taken_.erase(taken->op->results[0]);
    append(reshape(activated, op));
    return true;
  }

  /// Whether `value` reaches `reader` through reshapes, and nothing else reads any of them.
  [[nodiscard]] bool goes_only_to(ValueId value, const Op& reader) const {
    while (readers_[value].size() == 1 && readers_[value][0] != nullptr) {
      const Op& next = *readers_[value][0];
      if (&next == &reader) return true;
      if (next.name != "stablehlo.reshape" && next.name != "stablehlo.transpose") break;
      value = next.results[0];
    }
    return false;
  }

  // Only for float32, where adding before the result is stored rounds as adding afterwards does.
  bool absorb_sum(const Op& sum) {
    if (sum.name != "stablehlo.add" || main_.types[sum.results[0]].dtype != ir::DType::F32)
      return false;
    // The later call first, which keeps the earlier one where it is.
    ir::Dims sides{0, 1};
    std::ranges::sort(sides, std::greater{}, [&](std::int64_t side) {
      const Taken* taken = source_of(sum.operands[side]);
      return taken != nullptr ? taken->position : 0;
    });
    for (const std::int64_t side : sides) {
      const Taken* taken = source_of(sum.operands[side]);
      if (taken == nullptr || !goes_only_to(taken->op->results[0], sum)) continue;
      // A broadcast addend would have to be written out first.
      const ValueId addend = sum.operands[1 - side];
      if (!views_.is_reshape(addend)) continue;
      ir::Signature signature = taken->signature;
      signature.offers_addend = true;
      const ir::KernelPlan plan = taken->kernel->plan(signature);
      const auto* call = std::get_if<ir::KernelCall>(&plan);
      if (call == nullptr || !call->takes_addend) continue;

      // The call moves here, where the addend is known. Nothing reads the first one any more.
      Op both = *taken->op;
      both.operands.push_back(addend);
      both.results = sum.results;
      append(custom_call(*taken, std::move(both), *call));
      return true;
    }
    return false;
  }

  static Op reshape(ValueId value, const Op& in_place_of) {
    return {.name = "stablehlo.reshape",
            .operands = {value},
            .results = in_place_of.results,
            .origin = in_place_of.origin};
  }

  /// With its algebraic simplifier off, XLA would carry out transposes that undo one another.
  void append(Op op) {
    views_.add(op);
    const bool moves = op.name == "stablehlo.transpose" || op.name == "stablehlo.reshape";
    if (moves && !outcomes_.kernels.empty() && views_.is_reshape(op.results[0])) {
      if (const ValueId base = views_.of(op.results[0]).base; base != op.results[0])
        op = reshape(base, op);
    }
    main_.body.ops.push_back(std::move(op));
  }

  ir::Function& main_;
  const Graph& graph_;
  const std::vector<ir::Kernel>& kernels_;
  const std::string& platform_;
  const std::vector<Op> given_;
  /// Among the given ops. Null stands for the function's return.
  std::vector<std::vector<const Op*>> readers_;
  Views views_;
  /// By result, for the calls that could still do more.
  std::map<ValueId, Taken> taken_;
  Outcomes outcomes_;
};

}  // namespace

Outcomes select_kernels(ir::Module& module, const Graph& graph,
                        const std::vector<ir::Kernel>& kernels, const std::string& platform) {
  Outcomes outcomes = Selector(module.main, graph, kernels, platform).run();
  decompose(module, module.main,
            [](const Op& op) { return op.composite && op.composite->version == 0; });

  // XLA may put its own approximation in place of a chlo composite. A composite would then differ
  // from its inlined decomposition.
  for (auto& [name, function] : module.decompositions) {
    decompose(module, function,
              [](const Op& op) { return op.composite && op.composite->name.starts_with("chlo."); });
  }
  clean_up(module);
  for (const ir::Kernel& kernel : kernels) {
    const bool is_hold = kernel.composite == "composite.hold" && kernel.platform == platform;
    if (is_hold && !outcomes.kernels.empty()) hold_tables(module.main, kernel);
  }
  return outcomes;
}

}  // namespace wholeop::passes
