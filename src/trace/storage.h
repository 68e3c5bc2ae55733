// The memory behind a tensor and all its views. The caller holds the Lock.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "trace/layout.h"
#include "trace/value.h"

namespace wholeop::trace {

class Journal;

/// Holds one value, in the logical shape and with the layout of the last full write. Reading it
/// through that layout records nothing. What was never written reads as zeros.
class Storage : public std::enable_shared_from_this<Storage> {
 public:
  explicit Storage(std::int64_t bytes);

  ValueRef read(const Layout& layout);
  /// `value` has the layout's type. Along a stride of 0, its first element is the one written.
  void write(const Layout& layout, ValueRef value);

  /// Splits what `layout` shows. Later writes through that layout keep the sharding. Null leaves it
  /// open again.
  void shard(const Layout& layout, ir::ShardingRef sharding);

  /// Throws if the layout reaches past the end.
  void check_holds(const Layout& layout) const;

  /// Null before the first write.
  [[nodiscard]] const ValueRef& value() const { return value_; }
  [[nodiscard]] const Layout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  [[nodiscard]] std::uint64_t birth() const { return birth_; }

  /// Makes it known to the current Sink, or else to the calling thread's Journal.
  void list();
  /// Makes it count as made in the current Sink.
  void adopt();

  /// It was made in a Capture, and only that one's backward pass is meant to read it.
  bool is_private = false;
  /// No error undoes a write to it.
  bool is_irreversible = false;
  /// It has taken another's place, as a module's buffer or a parameter's data.
  bool is_successor = false;
  /// A tensor that needs a gradient has used it.
  bool is_weight = false;
  /// The id of the Capture that it was made in, if any.
  std::uint64_t scope = 0;

 private:
  friend Journal;

  /// What it held from one write to the next.
  struct Version {
    ValueRef value;
    Layout layout;
    Time written_at;
    Time replaced_at;
  };

  /// Whether writing it loads or restores state. Eager may do so after an error too, as in a
  /// `finally` block, and undoing that would lose the only copy.
  [[nodiscard]] bool would_load(const Value& next, bool is_whole) const;
  /// Keeps what it holds now, if an error could still call for that.
  void keep_version(const Value& next, Time now);
  /// What it held at that time, as far back as it remembers. Null if it remembers nothing so old.
  [[nodiscard]] const Version* version_at(Time time) const;
  /// Those that are older than the latest value for which `test` holds.
  [[nodiscard]] std::span<const Version> versions_before(
      const std::function<bool(const Value&)>& test) const;
  void go_back_to(const Version& version);

  /// A write that `is_load` stays when the thread's pending checks fail.
  void replace(Layout layout, ValueRef value, bool is_load);
  void store(Layout layout, ValueRef value, bool is_load);
  /// It writes if there is an `update`.
  [[nodiscard]] ValueRef record_view(const Layout& view, ValueRef update,
                                     const ir::Type& result) const;

  struct View {
    Layout layout;
    std::weak_ptr<Value> value;
  };
  View& last_view_at(std::int64_t offset);
  void forget_views();

  std::int64_t bytes_;
  ValueRef value_;
  Layout layout_;
  /// The id of the last value here that had a buffer.
  std::uint64_t last_buffer_ = 0;
  Time written_at_ = 0;
  /// Oldest first.
  std::vector<Version> history_;
  /// The one that lists it, if any, and since when.
  const Journal* journal_ = nullptr;
  Time listed_at_ = 0;
  /// The same time, while that one also lists it among those with a history.
  Time history_listed_at_ = 0;
  std::uint64_t birth_ = next_value_id();

  /// The last view that was read at the offset 0, and at each other. Repeated reads of it give one
  /// value, so that patterns see that they are the same.
  View first_view_;
  std::map<std::int64_t, View> views_;
  size_t sweep_views_at_ = 0;
};

}  // namespace wholeop::trace
