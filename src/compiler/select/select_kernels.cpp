#include "compiler/select/select_kernels.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "compiler/lower/decompose.h"
#include "compiler/select/custom_call.h"
#include "compiler/select/views.h"

namespace wholeop::compiler {
namespace {

using ir::Op;
using ir::ValueId;

bool contains(const std::vector<std::int64_t>& indices, std::size_t index) {
  return std::ranges::find(indices, static_cast<std::int64_t>(index)) != indices.end();
}

/// Rebuilds a block's ops in order. A kernel is first called alone. When a later op turns
/// out to be something that it offered to do, the call is made again with that included.
class Selector {
 public:
  Selector(ir::Function& function, ir::Block& block, const std::function<Offer(const Op&)>& offer,
           const Destination& destination, Selected& selected)
      : function_(function),
        ops_(block.ops),
        offer_(offer),
        destination_(destination),
        given_(std::exchange(block.ops, {})),
        views_(function),
        selected_(selected) {
    for (const Op& op : given_) {
      for (const ValueId operand : op.operands) readers_[operand].push_back(&op);
      for (const ir::Block& region : op.regions) add_unknown_readers(region);
    }
    for (const ValueId result : block.results) readers_[result].push_back(nullptr);
  }

  void run() {
    for (const Op& op : given_) {
      if (op.composite ? !select(op, *op.composite) : !absorb_sum(op)) append(op);
    }
  }

 private:
  /// A composite that a kernel has taken.
  struct Taken {
    const Op* op;
    const ir::Kernel* kernel;
    ir::Signature signature;
    std::size_t position;  ///< Of its custom call.
  };

  void add_unknown_readers(const ir::Block& region) {
    for (const ValueId result : region.results) readers_[result].push_back(nullptr);
    for (const Op& op : region.ops) {
      for (const ValueId operand : op.operands) readers_[operand].push_back(nullptr);
      for (const ir::Block& inner : op.regions) add_unknown_readers(inner);
    }
  }

  [[nodiscard]] const std::vector<const Op*>& readers_of(ValueId value) const {
    static const std::vector<const Op*> kNone;
    const auto found = readers_.find(value);
    return found != readers_.end() ? found->second : kNone;
  }

  bool keep(const Op& op, std::string reason) {
    selected_.uses.push_back(use_of(function_, op, Fate::Kept, std::move(reason)));
    return false;
  }

  bool select(const Op& op, const ir::Composite& composite) {
    Offer offer = offer_(op);
    if (!offer.is_allowed) return keep(op, kLeftOut);
    if (function_.has_foreign_types(op))
      return keep(op, "no kernel takes a dynamic shape or a type of that kind");
    if (!op.attributes.empty()) return keep(op, "a kernel would drop its " + op.attributes[0].name);
    ir::Signature signature = signature_of(op, composite);
    signature.result_places = std::move(offer.result_places);
    signature.precision = offer.precision;
    const Choice users = choose_kernel(destination_, composite.name, signature, true);
    if (users.kernel != nullptr) {
      replace(op, users, signature);
    } else if (!absorb_activation(op, composite)) {
      const Choice built_in = choose_kernel(destination_, composite.name, signature, false);
      if (built_in.kernel == nullptr) {
        const std::string& reason = users.declined.empty() ? built_in.declined : users.declined;
        return keep(op, reason.empty() ? kNoKernel : reason);
      }
      replace(op, built_in, signature);
    }
    has_kernels_ = true;
    selected_.uses.push_back(use_of(function_, op, Fate::Kernel, users.declined));
    if (destination_.compares)
      selected_.replacements.push_back(
          {bare_name(composite.name), users.kernel != nullptr, op, signature.unread_results});
    return true;
  }

  void replace(const Op& op, const Choice& choice, const ir::Signature& signature) {
    if (choice.call.emit) {
      for (Op& each : spell_out(choice.call.emit, op, function_)) append(std::move(each));
      return;
    }
    Taken taken{&op, choice.kernel, signature, ops_.size()};
    append_call(taken, op, choice.call);
    selected_.may_raise = selected_.may_raise || choice.kernel->is_users;
    if (op.results.size() == 1 && choice.call.ordered_results.empty() && !choice.kernel->is_users)
      taken_.emplace(op.results[0], std::move(taken));
  }

  [[nodiscard]] ir::Signature signature_of(const Op& op, const ir::Composite& composite) const {
    ir::Signature signature{function_.types_of(op.operands), function_.types_of(op.results),
                            composite.attributes};

    signature.version = composite.version;
    for (const ValueId operand : op.operands)
      signature.placements.push_back(views_.of(operand).placement);
    for (const ValueId result : op.results) {
      const auto& readers = readers_of(result);
      if (readers.empty()) signature.unread_results.push_back(std::ssize(signature.result_orders));
      const auto transpose = std::ranges::find_if(readers, [](const Op* reader) {
        return reader != nullptr && reader->name == "stablehlo.transpose";
      });
      signature.result_orders.push_back(
          transpose == readers.end()
              ? ir::dims_between(0, function_.types[result].rank())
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
    make_custom_call(function_, op, taken.kernel->target, call);
    return op;
  }

  void append_call(const Taken& taken, Op op, const ir::KernelCall& call) {
    std::vector<Op> transposes;
    for (const std::int64_t index : call.ordered_results) {
      const ir::Dims& order = taken.signature.result_orders[index];
      const ir::Type type = function_.types[op.results[index]];
      const ValueId ordered = function_.add_value({type.dtype, ir::pick(type.shape, order)});
      transposes.push_back({"stablehlo.transpose",
                            {ordered},
                            {std::exchange(op.results[index], ordered)},
                            {{"permutation", ir::dense_array(ir::inverse(order))}}});
      transposes.back().origin = op.origin;
      transposes.back().location = op.location;
    }
    append(custom_call(taken, std::move(op), call));
    for (Op& transpose : transposes) append(std::move(transpose));
  }

  /// The call that gave this value, in this or another shape.
  Taken* source_of(ValueId value) {
    const auto found = taken_.find(views_.of(value).base);
    return found != taken_.end() && views_.is_reshape(value) ? &found->second : nullptr;
  }

  bool absorb_activation(const Op& op, const ir::Composite& composite) {
    if (op.operands.size() != 1 || op.results.size() != 1 ||
        function_.types[op.operands[0]] != function_.types[op.results[0]])
      return false;
    const Taken* taken = source_of(op.operands[0]);
    if (taken == nullptr || composite.version != 1) return false;
    ir::Signature signature = taken->signature;
    signature.activation = {bare_name(composite.name), composite.attributes};
    const ir::KernelPlan plan = taken->kernel->plan(signature);
    const auto* call = std::get_if<ir::KernelCall>(&plan);
    if (call == nullptr || !call->takes_activation) return false;

    Op both = *taken->op;
    const ValueId activated = function_.add_value(signature.results[0]);
    both.results.push_back(activated);
    ops_[taken->position] = custom_call(*taken, std::move(both), *call);
    taken_.erase(taken->op->results[0]);
    append(reshape(activated, op));
    return true;
  }

  /// Whether `value` reaches `reader` through reshapes, and nothing else reads any of them.
  [[nodiscard]] bool goes_only_to(ValueId value, const Op& reader) const {
    while (readers_of(value).size() == 1 && readers_of(value)[0] != nullptr) {
      const Op& next = *readers_of(value)[0];
      if (&next == &reader) return true;
      if (next.name != "stablehlo.reshape" && next.name != "stablehlo.transpose") break;
      value = next.results[0];
    }
    return false;
  }

  // Only for float32, where adding before the result is stored rounds as adding afterwards does.
  bool absorb_sum(const Op& sum) {
    if (sum.name != "stablehlo.add" || !sum.attributes.empty() ||
        function_.has_foreign_types(sum) || function_.types[sum.results[0]].dtype != ir::DType::F32)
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
            .origin = in_place_of.origin,
            .location = in_place_of.location};
  }

  /// With its algebraic simplifier off, XLA would carry out transposes that undo one another.
  void append(Op op) {
    views_.add(op);
    const bool moves = op.name == "stablehlo.transpose" || op.name == "stablehlo.reshape";
    if (moves && has_kernels_ && op.attributes.size() <= 1 && views_.is_reshape(op.results[0])) {
      if (const ValueId base = views_.of(op.results[0]).base; base != op.results[0])
        op = reshape(base, op);
    }
    ops_.push_back(std::move(op));
  }

  ir::Function& function_;
  std::vector<Op>& ops_;
  const std::function<Offer(const Op&)>& offer_;
  const Destination& destination_;
  const std::vector<Op> given_;
  /// Among the given ops. Null stands for the block's return, or an op in a region.
  std::unordered_map<ValueId, std::vector<const Op*>> readers_;
  Views views_;
  /// By result, for the calls that could still do more.
  std::map<ValueId, Taken> taken_;
  bool has_kernels_ = false;
  Selected& selected_;
};

}  // namespace

Use use_of(const ir::Function& function, const Op& composite, Fate fate, std::string reason) {
  Use use{.name = composite.composite ? bare_name(composite.composite->name) : composite.name,
          .fate = fate,
          .reason = std::move(reason),
          .place = composite.origin};
  for (const ValueId operand : composite.operands)
    use.operands.push_back(function.type_text(operand));
  for (const ValueId result : composite.results) use.results.push_back(function.type_text(result));
  return use;
}

void select_kernels(ir::Function& function, ir::Block& block,
                    const std::function<Offer(const Op&)>& offer, const Destination& destination,
                    Selected& selected) {
  if (std::ranges::any_of(block.ops, [](const Op& op) { return op.composite.has_value(); }))
    Selector(function, block, offer, destination, selected).run();
}

void select_kernels(ir::Function& function, const std::function<Offer(const Op&)>& offer,
                    const Destination& destination, Selected& selected) {
  const auto select_in = [&](ir::Block& block) {
    select_kernels(function, block, offer, destination, selected);
  };
  for_each_op(function.body, [&](Op& op) { std::ranges::for_each(op.regions, select_in); });
  select_in(function.body);
}

}  // namespace wholeop::compiler
