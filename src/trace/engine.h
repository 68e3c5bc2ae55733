// What the core needs from outside: something to compile and run StableHLO, and the interpreter.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "ir/kernel.h"
#include "ir/types.h"
#include "trace/error.h"

namespace wholeop::trace {

/// A buffer or an executable. It may be released on any thread, with any lock held.
using Handle = std::shared_ptr<void>;

class Engine {
 public:
  struct Run {
    std::vector<Handle> results;
    /// Ctrl-C or the like, if it came once the program had run. The caller keeps the results,
    /// since the donated buffers are gone, and then throws this.
    std::exception_ptr interruption;
  };

  virtual ~Engine() = default;

  virtual std::string platform() = 0;
  virtual const std::vector<ir::Kernel>& kernels() = 0;

  /// Both copy; the data is in row-major order.
  virtual Handle upload(const ir::Type& type, const void* data) = 0;
  virtual void download(const Handle& buffer, const ir::Type& type, void* data) = 0;

  /// `emitted` is the same program before kernels were selected, for those who watch.
  virtual Handle compile(const std::string& module, const std::string& emitted) = 0;
  /// Throws Error if the program fails. Any other exception means that it did not start, or comes
  /// from a kernel that `may_raise`.
  virtual Run run(const Handle& executable, const std::vector<Handle>& arguments) = 0;
  /// Returns once all programs have finished.
  virtual void wait() = 0;
  /// Verifies a module in generic form, and gives it in the usual syntax.
  virtual std::string pretty(const std::string& module) = 0;

  /// Where the user's code is now, as "train.py:41". Empty on a thread that runs none.
  virtual std::string user_line() = 0;
  /// The interpreter's own exception for an error.
  virtual std::exception_ptr exception_for(const Error& error) = 0;
  /// Calls `block`, and lets other threads use the interpreter meanwhile.
  virtual void yield_during(const std::function<void()>& block) = 0;
};

/// Called once, before anything else in this layer.
void install_engine(std::unique_ptr<Engine> engine);
Engine& engine();

/// Guards all of this layer; it is recursive. Its holder may call the engine, which may need the
/// interpreter, because no thread keeps the interpreter while it waits here. Destructors in this
/// layer never take it.
class Lock {
 public:
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
};

/// Whether the calling thread is in a user's kernel. The program that called it holds the Lock,
/// perhaps on another thread, so taking the Lock throws.
bool& in_kernel();

}  // namespace wholeop::trace
