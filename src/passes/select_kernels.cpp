#include "passes/select_kernels.h"

#include <algorithm>
#include <utility>

#include "passes/custom_call.h"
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
  Selector(ir::Function& main, const Graph& graph, const Target& target)
      : main_(main),
        graph_(graph),
        target_(target),
        given_(std::move(main.body.ops)),
        readers_(main.types.size()),
        views_(main) {
    main.body.ops.clear();
    for (const Op& op : given_) {
      for (const ValueId operand : op.operands) readers_[operand].push_back(&op);
    }
    for (const ValueId result : main.body.results) readers_[result].push_back(nullptr);
  }

  Selected run() && {
    for (const Op& op : given_) {
      if (op.composite ? !select(op, *op.composite) : !absorb_sum(op)) append(op);
    }
    return std::move(selected_);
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

  bool select(const Op& op, const ir::Composite& composite) {
    const std::string& name = name_of(op);
    const Graph::Node& node = graph_.nodes[op.origin];
    if (node.call->entry->is_composite()) ++outcomes_.composites[name];
    if (node.treatment != Treatment::Kernel) {
      outcomes_.declined[name] = kLeftOut;
      return false;
    }
    const ir::Signature signature = signature_of(op, composite);
    const Choice users = choose_kernel(target_, composite.name, signature, true);
    if (!users.declined.empty()) outcomes_.declined[name] = users.declined;
    if (users.kernel != nullptr) {
      replace(op, users, signature);
    } else if (!absorb_activation(op)) {
      const Choice built_in = choose_kernel(target_, composite.name, signature, false);
      if (built_in.kernel == nullptr) {
        if (users.declined.empty())
          outcomes_.declined[name] = built_in.declined.empty() ? kNoKernel : built_in.declined;
        return false;
      }
      replace(op, built_in, signature);
    }
    ++outcomes_.kernels[name];
    if (target_.compares)
      selected_.replacements.push_back(
          {name, users.kernel != nullptr, op, signature.unread_results});
    return true;
  }

  void replace(const Op& op, const Choice& choice, const ir::Signature& signature) {
    Taken taken{&op, choice.kernel, signature, main_.body.ops.size()};
    append_call(taken, op, choice.call);
    selected_.may_raise = selected_.may_raise || choice.kernel->may_raise;
    if (op.results.size() == 1 && choice.call.ordered_results.empty() && !choice.kernel->is_users)
      taken_.emplace(op.results[0], std::move(taken));
  }

  [[nodiscard]] ir::Signature signature_of(const Op& op, const ir::Composite& composite) const {
    ir::Signature signature{main_.types_of(op.operands), main_.types_of(op.results),
                            composite.attributes};
    signature.result_places = graph_.nodes[op.origin].call->result_places();
    signature.version = composite.version;
    for (const ValueId operand : op.operands)
      signature.placements.push_back(views_.of(operand).placement);
    for (const ValueId result : op.results) {
      const auto& readers = readers_[result];
      if (readers.empty()) signature.unread_results.push_back(std::ssize(signature.result_orders));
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
      const bool is_any_shape = !call.needs_shapes && views_.is_reshape(op.operands[i]) &&
                                std::ranges::none_of(call.aliases, overwrites);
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
  const Target& target_;
  const std::vector<Op> given_;
  /// Among the given ops. Null stands for the function's return.
  std::vector<std::vector<const Op*>> readers_;
  Views views_;
  /// By result, for the calls that could still do more.
  std::map<ValueId, Taken> taken_;
  Selected selected_;
  Outcomes& outcomes_ = selected_.outcomes;
};

}  // namespace

Selected select_kernels(ir::Function& main, const Graph& graph, const Target& target) {
  return Selector(main, graph, target).run();
}

}  // namespace wholeop::passes
