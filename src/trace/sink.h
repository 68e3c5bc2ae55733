// Where a thread's ops go when they are recorded to be kept, and not to be run: the body of a
// composite (Capture) or an export (Tape). The caller holds the Lock for each call.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/per_thread.h"
#include "trace/seeding.h"
#include "trace/value.h"

namespace wholeop::trace {

class Storage;

/// While a thread is in one, nothing that it records is cut, and no error undoes it. They nest.
class Sink {
 public:
  /// What the user should do instead.
  struct Remedy {
    std::string in_composite;
    std::string in_export;
  };

  virtual ~Sink() = default;

  /// The calling thread's innermost, or null.
  static Sink* current() { return innermost(); }
  /// Goes back to the one that was current when this was entered, if it was.
  void leave();

  /// An error that says what the recorded code does, and what to change.
  [[nodiscard]] virtual Error refusal(const std::string& deed, const Remedy& remedy) const = 0;

  virtual void note(const std::shared_ptr<Node>& node) = 0;
  /// For a node that has been noted, and whose operands must be checked.
  virtual void note_check(const std::shared_ptr<Node>& /*node*/) {}
  virtual void note_new(Storage& /*storage*/) {}
  /// Gives whether the sink keeps track of it, in place of the thread's Journal.
  virtual bool note_written(Storage& /*storage*/) { return false; }

  [[nodiscard]] virtual bool is_input(const ValueRef& /*value*/) const { return false; }
  virtual void require_readable(const Storage& storage) const = 0;
  virtual void require_writable(const Storage& storage) const = 0;
  virtual void read(const ValueRef& value, void* data) = 0;

  /// Without one, random numbers are refused.
  std::optional<Seeding> seeding;

 protected:
  void push();

 private:
  friend bool is_exporting();
  friend bool has_values();

  static Sink*& innermost() { return runtime::per_thread<Sink*>(); }

  /// Whether its values stand for nothing yet, so that they cannot be computed, moved or sharded.
  [[nodiscard]] virtual bool is_abstract() const = 0;

  Sink* outer_ = nullptr;
  bool is_entered_ = false;
};

/// Whether the calling thread's ops are pending work, which will run.
inline bool is_live() { return Sink::current() == nullptr; }
/// Whether they have values, which is not so in the body of a composite.
bool has_values();
/// Whether they are part of an export, inside a composite or not.
bool is_exporting();

/// Throws the current sink's refusal, if there is a sink.
void require_live(const std::string& deed, const Sink::Remedy& remedy);
/// Throws in the body of a composite.
void require_values();

}  // namespace wholeop::trace
