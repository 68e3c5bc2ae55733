// What compiles and runs StableHLO for the core, and holds its buffers. The caller holds the
// EngineLock, except to upload or to ask for the platform, the kernels or the memory.
#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "ir/kernel.h"
#include "ir/module.h"
#include "ir/stablehlo.h"
#include "ir/types.h"
#include "runtime/error.h"
#include "targets/target.h"

namespace wholeop::compiler {
class Uncompiled;
}  // namespace wholeop::compiler

namespace wholeop::runtime {

/// A buffer or an executable. It may be released on any thread, with any lock held.
using Handle = std::shared_ptr<void>;

/// Whether it is a small tensor of integers or bools, as a batch's tokens and masks are. The host
/// keeps its own copy of those that it gives to another device.
inline bool is_counts(const ir::Type& type) {
  constexpr std::int64_t kMostElements = 1U << 19U;
  return (is_integer(type.dtype) || type.dtype == ir::DType::Bool) &&
         type.elements() <= kMostElements;
}

class Engine {
 public:
  struct Run {
    std::vector<Handle> results;
    /// Ctrl-C or the like, if it came once the program had run. The caller keeps the results,
    /// since the donated buffers are gone, and then throws this.
    std::exception_ptr interruption;
  };

  struct Compiled {
    Handle executable;
    /// Whether it was read from the cache on disk.
    bool was_stored = false;
  };

  virtual ~Engine() = default;

  virtual const std::string& platform() = 0;
  const targets::Target& target();
  virtual const std::vector<ir::Kernel>& kernels() = 0;

  /// Both copy; the data is in row-major order.
  virtual Handle upload(const ir::Type& type, const void* data) = 0;
  virtual void download(const Handle& buffer, const ir::Type& type, void* data) = 0;

  /// Whether it can be read with no transfer.
  virtual bool is_on_host(const Handle& buffer) = 0;

  /// A copy that is laid out so. A program lays out its arguments as it needs them in any case.
  virtual Handle place(const Handle& buffer, ir::ShardingRef sharding) = 0;
  /// As for a Destination.
  virtual std::vector<ir::ShardingRef> propagate(const ir::Module& module) = 0;

  /// Shows a new program to those who watch. `emitted` gives it as it was before kernels.
  virtual void announce(const std::function<std::string()>& emitted) = 0;
  virtual Compiled compile(const ir::Module& module) = 0;
  /// It makes sure of its memory before it overwrites a donated argument.
  virtual Run run(const Handle& executable, const std::vector<Handle>& arguments) = 0;
  /// Runs on the host. Where the device's memory is not the host's, its arguments are copied there.
  virtual Run interpret(const compiler::Uncompiled& program, const std::vector<Handle>& arguments,
                        std::span<const ir::Number> numbers) = 0;
  /// A hint that the calling thread will soon run a program. It needs no lock.
  virtual void expect_run() = 0;
  /// Whether a run that failed had used up this argument all the same.
  virtual bool is_lost(const Handle& buffer) = 0;
  /// Returns once all programs have finished.
  virtual void wait() = 0;
  virtual std::pair<std::size_t, std::size_t> free_and_total_bytes() = 0;
  /// The bytes in use, their peak, and those reserved, if the device has started and tells them.
  virtual std::optional<std::array<std::int64_t, 3>> memory_in_use() = 0;
  virtual void reset_peak_memory() = 0;
  /// Verifies a module in generic form, and gives it in the usual syntax.
  virtual std::string pretty(const std::string& module) = 0;

 private:
  std::atomic<const targets::Target*> target_ = nullptr;
};

/// Called once, before anything else in this layer.
void install_engine(std::unique_ptr<Engine> engine);
Engine& engine();
/// Unlike the built-in ones, they may fail in the middle of a program.
bool has_users_kernels();

}  // namespace wholeop::runtime
