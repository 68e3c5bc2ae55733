// Records a whole step for an export. The caller holds the Lock for each call.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/module.h"
#include "ops/checks.h"
#include "trace/sink.h"
#include "trace/value.h"

namespace wholeop::trace {

/// While a thread is on one, nothing that it records is run or cut. A value that it reads must not
/// depend on the state, and becomes a guard.
class Tape final : public Sink {
 public:
  enum class Role : std::uint8_t { Argument, Buffer, State, Gradient };

  struct Given {
    ValueRef value;
    Role role = Role::State;
    /// Otherwise only its type counts, and it is never computed.
    bool is_known = true;
  };

  /// A call that is in the step's program.
  struct Call {
    std::string name;
    std::int64_t site = -1;
    /// The input that is its first operand, if one is.
    std::optional<std::size_t> input;
  };

  struct Check {
    std::size_t call = 0;
    ops::Check check;
  };

  struct Step {
    /// Each op's origin is the index of its call. With checks, their flags are one more result. It
    /// donates the state that it replaces.
    ir::Module module;
    std::vector<Call> calls;
    std::vector<Check> checks;
  };

  /// `locate` gives a number for the place in the user's code where a node is being recorded.
  explicit Tape(std::function<std::int64_t()> locate) : locate_(std::move(locate)) {}

  /// Begins a call of the step, and gives the inputs that stand for these values. One that was an
  /// input of the last call stays so. What depends on the others is left over, and may not be used.
  std::vector<ValueRef> enter(const std::vector<Given>& given);
  /// `outputs` has the step's results, and each of `changed` is the index of an input that it
  /// replaces.
  [[nodiscard]] Step finish(const std::vector<ValueRef>& outputs,
                            const std::vector<std::size_t>& changed) const;
  /// Whether the value was computed from a gradient.
  [[nodiscard]] bool needs_backward(const ValueRef& value) const;
  [[nodiscard]] bool needs_arguments(const ValueRef& value) const;
  /// Whether all the inputs that it depends on are known.
  [[nodiscard]] bool can_compute(const ValueRef& value) const;
  /// What was recorded can no longer be computed.
  void close();

  [[nodiscard]] const std::vector<ValueRef>& inputs() const { return inputs_; }
  [[nodiscard]] bool is_input(const ValueRef& input) const override {
    return known_.contains(input.get());
  }
  /// Those that the inputs stand for. The step may not read them, since it would miss their
  /// updates.
  std::set<const Storage*> set_aside;

  [[nodiscard]] Error refusal(const std::string& deed, const Remedy& remedy) const override;
  void note(const std::shared_ptr<Node>& node) override { node->site = locate_(); }
  void note_check(const std::shared_ptr<Node>& node) override { checked_.push_back(node); }
  void require_readable(const Storage& storage) const override;
  /// Throws for a storage that is older than the Tape.
  void require_writable(const Storage& storage) const override;
  void read(const ValueRef& value, void* data) override;

 private:
  struct Input {
    ValueRef value;
    Role role = Role::State;
    /// Absent once it is left over.
    std::optional<std::size_t> index;
  };

  [[nodiscard]] bool is_abstract() const override { return false; }
  [[noreturn]] void refuse(const std::string& deed, const std::string& remedy) const;
  [[nodiscard]] bool depends_on(const ValueRef& value, bool (*test)(const Input&)) const;
  /// The inputs that the value depends on. Throws if any is left over.
  [[nodiscard]] std::vector<const Input*> inputs_of(const std::vector<ValueRef>& values) const;

  std::function<std::int64_t()> locate_;
  std::uint64_t birth_ = take_id() + 1;
  std::unordered_map<const Value*, Input> known_;
  std::vector<ValueRef> inputs_;
  std::vector<ValueRef> guards_;
  /// They are in the step's program even if nothing uses their results.
  Nodes checked_;
};

}  // namespace wholeop::trace
