#include "targets/cpu/interpreter/program.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "targets/cpu/interpreter/blocks.h"
#include "targets/cpu/interpreter/memory.h"
#include "targets/cpu/interpreter/sweep.h"

namespace wholeop::interpreter {
namespace {

using Result = compiler::Uncompiled::Result;
using Argument = compiler::Uncompiled::Argument;

/// ATen gave its warnings when the call was planned.
class Silence final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

class Run {
 public:
  Run(const Program& program, std::span<Argument> arguments, std::span<const ir::Number> numbers,
      bool may_donate)
      : program_(program),
        arguments_(arguments),
        slots_(program.slots),
        bits_(program.scalar_dtypes.size()) {
    may_donate = may_donate &&
                 std::ranges::any_of(program.arguments, &Program::Input::is_donated) &&
                 can_allocate({kMostRounding * program.peak});
    for (size_t i = 0; i < arguments.size(); ++i) {
      const auto [type, is_donated] = program.arguments[i];
      slots_[i].data = static_cast<std::byte*>(arguments[i].address);
      if (may_donate && is_donated) slots_[i] = donated(arguments[i], *type);
    }
    for (size_t i = 0; i < bits_.size(); ++i) {
      Array& slot = slots_[arguments.size() + i];
      slot.number = i < numbers.size() ? &numbers[i] : &program.literals[i - numbers.size()];
      bits_[i] = compiler::bits_of(*slot.number, program.scalar_dtypes[i]);
      slot.data = reinterpret_cast<std::byte*>(&bits_[i]);
    }
    if (program.flags.elements() > 0) {
      flags_ = allocate(program.flags);
      next_flag_ = flags_.as<std::int64_t>();
      std::fill_n(next_flag_, program.flags.elements(), 0);
    }
  }

  std::vector<Result> operator()() && {
    for (const Program::Instruction& instruction : program_.instructions) perform(instruction);
    sweep_.finish();
    std::vector<Result> results;
    results.reserve(program_.outputs.size() + 1);
    for (const ir::Type* type : program_.outputs) results.push_back(hand_over(fetch(), *type));
    if (flags_.memory) results.push_back(hand_over(std::move(flags_), program_.flags));
    return results;
  }

 private:
  Array fetch() {
    const auto [slot, is_last] = *link_++;
    return is_last ? std::move(slots_[slot]) : Array(slots_[slot]);
  }

  void perform(const Program::Instruction& instruction) {
    static const Wishes kNone;
    const Prepared& prepared = *instruction.prepared;
    const ops::Call& call = *prepared.call;
    const Program::Link* const first_link = link_;
    bool is_tainted = false;
    for (size_t i = 0; i < call.operands.size(); ++i) {
      is_tainted = is_tainted || (!tainted_.empty() && tainted_[link_->slot]);
      operands_.push_back(fetch());
    }
    const bool is_deferred = prepared.step.defer && !instruction.is_checked && !is_tainted &&
                             prepared.step.defer(operands_, results_, sweep_);
    if (!is_deferred) sweep_.finish();
    if (instruction.is_checked && prepared.checker)
      is_tainted = fails(*prepared.checker, is_tainted);
    if (is_tainted) {
      // They are discarded, and ATen must not see what a check has refused.
      tainted_.resize(slots_.size());
      for (const ops::Result& result : call.results)
        std::memset(results_.emplace_back(allocate(result.type)).data, 0, bytes_of(result.type));
    } else if (!is_deferred) {
      prepared.step.run(operands_, results_, instruction.wishes ? *instruction.wishes : kNone);
    }
    if (!operands_.empty() && operands_[0].is_offered && !first_link->is_last)
      take_copy(slots_[first_link->slot], call.operands[0].type);
    sweep_.take(operands_);
    for (Array& result : results_) {
      const auto [slot, is_last] = *link_++;
      if (is_last) continue;
      slots_[slot] = std::move(result);
      if (!tainted_.empty()) tainted_[slot] = is_tainted;
    }
    sweep_.take(results_);
  }

  /// It takes the original's place if that frees as much memory, and it is in the usual order.
  void take_copy(Array& original, const ir::Type& type) {
    Array& copy = operands_[0];
    copy.is_offered = false;
    if (copy.strides.empty() && original.memory && original.memory.use_count() == 1 &&
        is_dense(original, type.shape))
      original = copy;
  }

  bool fails(const Checker& checker, bool is_tainted) {
    const std::span flags(next_flag_, 2 * checker.checks.size());
    next_flag_ = std::to_address(flags.end());
    if (!is_tainted) checker.run(operands_, flags.data());
    for (size_t i = 0; i < flags.size(); i += 2) is_tainted = is_tainted || flags[i] != 0;
    return is_tainted;
  }

  /// A later program may overwrite a result, so it shares its memory with nothing.
  [[nodiscard]] Result hand_over(Array array, const ir::Type& type) const {
    bool is_own = array.memory && array.memory.use_count() == 1 && array.strides.empty() &&
                  std::cmp_equal(array.memory.nbytes(), bytes_of(type));
    if (const Argument* const donor = is_own ? donor_of(array) : nullptr) {
      const auto index = static_cast<size_t>(donor - arguments_.data());
      if (program_.argument_type(index) == type) return {.argument = index};
      is_own = false;
    }
    if (!is_own) {
      const Array shared = std::exchange(array, allocate(type));
      copy(shared, array, type);
    }
    return {{std::make_shared<c10::Storage>(std::move(array.memory)), array.data}};
  }

  const Program& program_;
  std::span<Argument> arguments_;
  std::vector<Array> slots_;
  std::vector<std::uint64_t> bits_;
  const Program::Link* link_ = program_.links.data();
  Arrays operands_;
  Arrays results_;
  Sweep sweep_;
  Array flags_;
  std::int64_t* next_flag_ = nullptr;
  /// By slot. Empty until a check fails.
  std::vector<bool> tainted_;
};

}  // namespace

std::vector<Result> Program::run(std::span<Argument> given, std::span<const ir::Number> numbers,
                                 bool may_donate) const {
  forget_threads();
  const RoundingScope rounding;
  // Nothing of the caller's applies: not autograd, autocast or a dispatch mode.
  const c10::impl::ForceDispatchKeyGuard plain(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  return Run(*this, given, numbers, may_donate)();
}

}  // namespace wholeop::interpreter
