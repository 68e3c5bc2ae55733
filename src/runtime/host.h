// What the core needs from Python: the user's line, warnings, exceptions, the profiler and the GIL.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/error.h"

namespace wholeop::runtime {

/// An event for the profiler, which lasts as long as this lives.
using Span = std::shared_ptr<void>;

class Host {
 public:
  virtual ~Host() = default;

  /// Where the user's code is now, as "train.py:41". Empty on a thread that runs none.
  virtual std::string user_line() = 0;
  /// The warning may be raised as an error.
  virtual void warn_of_recompiles(const std::string& message, const std::string& line) = 0;
  /// A warning that is never raised.
  virtual void log(const std::string& message) = 0;
  /// As torch.use_deterministic_algorithms has set it.
  virtual bool wants_determinism() = 0;
  virtual Span profiled(std::string_view name) = 0;
  /// Prints the error of a thread that has ended.
  virtual void show_uncaught(const Error& error) = 0;
  /// Python's own exception for an error.
  virtual std::exception_ptr exception_for(const Error& error) = 0;
  /// Whether it is Ctrl-C or the like, which says nothing about the work that it stopped.
  virtual bool is_interruption(const std::exception_ptr& thrown) = 0;
  /// It expires before a `join` of the calling thread returns. Absent if that is not Python's.
  virtual std::optional<std::weak_ptr<const void>> thread_life() = 0;
  /// Calls `block`, and lets other threads use Python meanwhile.
  virtual void yield_during(const std::function<void()>& block) = 0;
};

/// Called once, before anything else in this layer.
void install_host(std::unique_ptr<Host> host);
Host& host();

}  // namespace wholeop::runtime
