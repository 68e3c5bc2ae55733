// The pending graph. Values never change what they stand for; a run only turns them into buffers.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/graph.h"
#include "compiler/options.h"
#include "ir/stablehlo.h"
#include "ops/call.h"
#include "ops/index_range.h"
#include "runtime/engine.h"
#include "runtime/error.h"
#include "runtime/findings.h"
#include "trace/lock.h"

namespace wholeop::trace {

using runtime::Cause;
using runtime::Error;
using runtime::Handle;

struct Node;

/// A place in the order of recording, as `take_id` gives.
using Time = std::uint64_t;

/// Counts the nodes that one thread has recorded and that still exist.
using NodeCount = std::atomic<std::int64_t>;

/// One call of `backward()`. It lives as long as any of its work is pending.
struct Pass {
  Time start;
};

/// Exactly one of `node`, `buffer`, `number` and `error` is set, except for the inputs of a
/// Capture.
///
/// Reference counts carry meaning: a run keeps each value that anything outside it still holds, and
/// may donate a buffer that nothing outside it holds.
struct Value {
  explicit Value(ir::Type type);
  /// Its type lies in `keeper`, or lives for ever.
  Value(const ir::Type& type, std::shared_ptr<const void> keeper);

  // What each cut reads comes first.
  std::shared_ptr<Node> node;
  std::shared_ptr<const Error> error;
  /// The last cut that took it in, and its place there.
  std::uint64_t cut = 0;
  std::uint32_t place_in_cut = 0;
  /// For a number: it is an argument of programs from the start.
  bool varies = false;
  /// A running program will drop or overwrite it, so it must not be revived from a weak pointer.
  bool is_spent = false;
  /// It is known to start at 0, and never to decrease.
  bool ascends = false;
  Handle buffer;
  std::optional<ir::Number> number;
  /// Asked for, or else given by the program that computed it.
  ir::ShardingRef sharding = nullptr;

  const ir::Type& type;
  std::shared_ptr<const void> keeper;
  std::optional<ops::IndexRange> range;
  /// For a float with no dimensions that came from the host: what it is.
  std::optional<double> known;
  /// The birth of the first storage that held it, or 0.
  std::uint64_t home = 0;
  std::uint64_t id;
  /// The id of the buffer that this value's storage held before, if any.
  std::uint64_t replaces = 0;

 private:
  explicit Value(const std::shared_ptr<const ir::Type>& own) : Value(*own, own) {}
};

using ValueRef = std::shared_ptr<Value>;

struct Node {
  explicit Node(std::shared_ptr<NodeCount> owner);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Leaves it to no thread: it runs only when something asks for its results.
  void abandon();

  // What each cut reads comes first.
  std::vector<ValueRef> operands;
  /// The order of recording, which is a topological order.
  Time sequence;
  /// The last search of the graph that came by it.
  std::uint64_t visit = 0;
  std::vector<std::weak_ptr<Value>> results;
  bool has_run = false;
  bool is_backward = false;
  /// In a backward pass with gradients on.
  bool is_recomputed = false;
  /// Whether it, or a pending op that it depends on, gives floats.
  bool needs_floats = false;
  /// Whether it, or a pending op that it depends on, has `checked_at`.
  bool needs_check = false;
  compiler::Optimizer optimizer = compiler::Optimizer::None;
  ops::CallRef call;
  std::shared_ptr<const compiler::Options> options;
  /// Set if the program must check its operands: the user's line.
  std::shared_ptr<const std::string> checked_at;
  std::unique_ptr<const compiler::AdamSettings> adam;

  /// That of the thread that recorded it, or null once it is abandoned.
  std::shared_ptr<NodeCount> owner;
  std::int64_t depth = 1;
  std::shared_ptr<const Pass> pass;
  /// On a Tape: what its `locate` said.
  std::int64_t site = -1;
  /// While this lives, the node runs only when something asks for its results.
  std::weak_ptr<const void> shelved_by;
};

/// Whether any of its results is still to be computed.
bool is_pending(const Node& node);

/// Whether it is pending, and depends on numbers alone.
bool is_constant(const Value& value);

inline const ir::Type& type_of(const ValueRef& value) { return value->type; }

using Nodes = std::vector<std::shared_ptr<Node>>;

/// Values that are made from now on have this id or a higher one.
std::uint64_t next_value_id();
/// A number that is higher than any id or sequence so far.
std::uint64_t take_id();

}  // namespace wholeop::trace
