// What is pending in one thread. Threads share values, but not cuts or errors. The caller holds the
// Lock.
#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "trace/journal.h"
#include "trace/loops.h"
#include "trace/sketch.h"
#include "trace/value.h"

namespace wholeop::trace {

/// A check that failed, or a program that gave no results.
struct Failure {
  std::exception_ptr thrown;
  /// What was changed from here on is to be undone.
  Savepoint from;
  /// The values that were computed from what a check refused, each with that check's error.
  std::vector<std::pair<std::weak_ptr<Value>, std::shared_ptr<const Error>>> tainted;
  /// The program's nodes, if it gave no results.
  Nodes unrun;
};

/// The other processes in one collective of a backward pass.
struct Exchange {
  std::weak_ptr<Node> node;
  /// Tells them, before the collective runs, that this process refuses the batch.
  std::function<void(const Error&)> refuse;
  /// Once it has run: why one of them refused the batch, if one did.
  std::function<std::optional<Error>()> refusal;
};

/// A call of `backward()` that has not returned.
struct Backward {
  std::shared_ptr<const Pass> pass;
  /// Set if another process may refuse the batch.
  Savepoint savepoint;
  std::vector<Exchange> exchanges;
};

struct Lane {
  /// An op whose operands the program must check. It runs even if nothing uses its results.
  struct Check {
    std::shared_ptr<Node> node;
    Savepoint savepoint;
  };

  /// A call of `optimizer.step()` that has not returned.
  struct Step {
    Time start;
    Savepoint savepoint;
    /// All of it has been recorded, so a run that fails is the step's own.
    bool is_ending = false;
  };

  void add_check(const std::shared_ptr<Node>& node);
  [[nodiscard]] Nodes checked_nodes() const;
  /// Whether checks are pending outside a backward pass, and it is a constant or a copy of what
  /// existed before them.
  [[nodiscard]] bool predates_checks(const Value& value) const;

  std::shared_ptr<NodeCount> nodes = std::make_shared<NodeCount>(0);
  /// The longest chain recorded since the last sync.
  std::int64_t depth = 0;
  /// The nodes that are shelved or captured, which another sync would not run either.
  std::int64_t left_by_sync = 0;
  /// Since the thread began.
  std::int64_t uploaded_bytes = 0;
  LoopFinder loops;
  /// What the ends of backward passes have run since the last sync or read. To those who look at
  /// programs or for loops, it is still pending.
  Sketch ran_early;

  Journal journal;
  std::vector<Check> checks;
  /// The outermost first.
  std::vector<Step> steps;
  std::weak_ptr<Backward> backward;
  /// The last task of autograd's that was seen.
  int task = -1;
  /// The collectives that were recorded last, of which some may be pending.
  std::vector<std::weak_ptr<Node>> collectives;
  /// Its thread lets go of the lane only some time after others have seen that thread end.
  std::optional<std::weak_ptr<const void>> thread;
  /// Whether a program of its own is being compiled or run.
  bool is_running = false;
  /// One that has been found, and is still to be raised.
  std::optional<Failure> failure;
};

/// What `lane` gave last, and in which turn of the Lock.
struct LastLane {
  static Lane& anew();

  static inline Lane* lane = nullptr;
  static inline std::uint64_t turn = kNever;
};

/// The calling thread's, or in a backward pass that of the thread that started it.
inline Lane& lane() {
  // Asking the host takes too long to do it for each use.
  return LastLane::turn == Lock::turn() ? *LastLane::lane : LastLane::anew();
}
/// That of the thread that recorded the node, or null.
Lane* lane_of(const Node& node);
/// Commits every thread's journal, since a run may have computed their values too.
void commit_lanes();
/// Calls `finish` in the lane of each thread that has ended, and then frees that lane.
void sweep_lanes(const std::function<void()>& finish);

}  // namespace wholeop::trace
