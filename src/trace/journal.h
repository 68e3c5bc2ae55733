// What one thread has changed, for as long as an error could undo it. The caller holds the Lock.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "trace/storage.h"
#include "trace/value.h"

namespace wholeop::trace {

inline constexpr Time kNever = std::numeric_limits<Time>::max();

/// While one lives, its Journal can go back to that time, whatever has run since.
using Savepoint = std::shared_ptr<const Time>;

/// A storage remembers what it held until what replaces that has been computed, which costs no
/// memory: the old value is an input of that work anyway. Only a savepoint keeps it for longer.
class Journal {
 public:
  /// One write of a tensor that outlives its batch, which is still to be computed.
  struct Change {
    /// For a backward pass, which is undone whole, its start.
    Time time;
    /// The time of the tensor's next change.
    Time until;
    std::weak_ptr<Value> value;
  };

  Journal() = default;
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;

  void list(Storage& storage);
  /// Whether no storage is pending or has a history.
  bool is_empty();
  /// The values of living storages that are still to be computed, and are not shelved or abandoned.
  [[nodiscard]] std::vector<ValueRef> pending_values() const;
  /// Whether an op of a backward pass is still to compute what one of them holds.
  bool has_backward_values();

  /// For a change outside the storages. It is kept while `work` lives, or a savepoint lies before
  /// it.
  void add_undo(Time time, std::weak_ptr<const void> work, std::function<void()> undo);

  Savepoint savepoint(Time time);
  bool has_savepoints();
  /// It may also say so of one that is gone.
  [[nodiscard]] bool has_savepoint_since(Time time) const { return latest_savepoint_ > time; }

  /// The old values that nothing needs once those for which `is_run` holds are computed.
  std::vector<const Value*> superseded(const std::function<bool(const Value&)>& is_run);
  /// Forgets what has become so. Call it after each run, which may have donated those values.
  void commit();

  /// A constant that an optimizer has made as state, and has since updated.
  struct NewState {
    ValueRef first;
    ValueRef updated;
  };
  [[nodiscard]] std::vector<NewState> new_state() const;
  /// Lets each update of those take over its buffer, once they are computed.
  void follow_new_state();

  /// The changes to the storages whose present value is `chosen`, oldest first.
  [[nodiscard]] std::vector<Change> changes(const std::function<bool(const Value&)>& chosen) const;
  /// Undoes what was changed from that time on. Tensors that are younger stay as they are, and
  /// their work is abandoned.
  void roll_back(Time time);

 private:
  struct Listing {
    /// Null if it has died, or another thread has written it since.
    [[nodiscard]] std::shared_ptr<Storage> lock() const;

    std::weak_ptr<Storage> storage;
    Time time = 0;
  };

  struct Undo {
    Time time;
    std::weak_ptr<const void> work;
    std::function<void()> run;
  };

  void for_each_storage(const std::function<void(Storage&)>& visit) const;
  /// Sorted.
  std::vector<Time> savepoint_times();
  void commit_if_long();
  void drop_computed();

  /// Includes each storage that this thread wrote last, and that is pending or has a history.
  std::vector<Listing> storages_;
  /// Those of them that have a history. A run looks at no others, since a loop that reads may leave
  /// more pending in each turn.
  std::vector<Listing> with_history_;
  std::vector<Undo> undos_;
  std::vector<std::weak_ptr<const Time>> savepoints_;
  Time latest_savepoint_ = 0;
  std::size_t commit_at_ = 0;
  std::size_t drop_at_ = 0;
  bool may_have_backward_values_ = false;
};

/// When the node's work begins, for one who undoes it.
inline Time start_of(const Node& node) { return node.pass ? node.pass->start : node.sequence; }

}  // namespace wholeop::trace
