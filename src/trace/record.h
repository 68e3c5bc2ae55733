// Adds to the pending graph. The caller holds the Lock.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/per_thread.h"
#include "trace/value.h"

namespace wholeop::trace {

struct Lane;

/// What holds for the ops that are being recorded.
struct Recording {
  std::shared_ptr<const compiler::Options> options = std::make_shared<compiler::Options>();
  /// Tells whether the calling thread is in a backward pass.
  bool (*in_backward)() = [] { return false; };
  bool (*tracks_gradients)() = [] { return false; };
  /// Takes the calling thread's own lane, and gives that of the thread that it works for.
  Lane& (*lane_for)(const std::shared_ptr<Lane>& own) =
      [](const std::shared_ptr<Lane>& own) -> Lane& { return *own; };
  /// Mixed into the seed of each mask, so that ranks draw different ones.
  std::uint64_t mask_salt = 0;
  /// Whether a collective has been recorded.
  bool has_peers = false;
  /// Since the process began.
  std::atomic<std::uint64_t> runs = 0;
};

inline Recording& recording() {
  static auto& state = *new Recording;
  return state;
}

/// Whether the calling thread is in an optimizer's step. Its scalars follow a schedule, so they are
/// arguments from the start.
inline compiler::Optimizer& stepping_optimizer() {
  static_assert(compiler::Optimizer{} == compiler::Optimizer::None);
  return runtime::per_thread<compiler::Optimizer>();
}
inline bool in_optimizer() { return stepping_optimizer() != compiler::Optimizer::None; }

/// Gives one value for each result. Throws if an operand holds an error.
std::vector<ValueRef> record(const ops::CallRef& call, std::vector<ValueRef> operands);

/// `dtype` is Bool, I64, F32 or F64. The number keeps its precision until a program takes it.
ValueRef scalar(const ir::Number& number, ir::DType dtype, bool varies = false);

/// `value` converted and broadcast to `type`. The result is never a bare number.
ValueRef convert(ValueRef value, const ir::Type& type);
/// The same, and always the result of a new node.
ValueRef copy_of(ValueRef value, const ir::Type& type);
/// `value` with this sharding. It is a copy unless nothing else can be affected.
ValueRef sharded(ValueRef value, ir::ShardingRef sharding);
/// A constant of the program, from its elements in row-major order.
ValueRef literal(const ir::Type& type, const void* data);
ValueRef zeros(const ir::Type& type);

/// A number that starts as a constant even inside an optimizer.
ValueRef whole_number(std::int64_t number);

}  // namespace wholeop::trace
