#include "trace/lock.h"

#include <pthread.h>

#include <mutex>
#include <utility>

#include "runtime/host.h"

namespace wholeop::trace {
namespace {

using runtime::Error;

std::mutex mutex;
std::recursive_mutex engine_mutex;
thread_local int depth = 0;
/// In a forked child: a thread that no longer exists holds a mutex, and left its work half done.
bool is_abandoned = false;
std::uint64_t turns = 0;

void check_mutex_after_fork() {
  is_abandoned = !std::unique_lock(mutex, std::try_to_lock) ||
                 !std::unique_lock(engine_mutex, std::try_to_lock);
}

void acquire() {
  if (!mutex.try_lock()) runtime::host().yield_during([] { mutex.lock(); });
  ++turns;
}

[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, &check_mutex_after_fork);

}  // namespace

bool& in_kernel() {
  thread_local bool is_inside = false;
  return is_inside;
}

Lock::Lock() {
  if (in_kernel()) throw Error("a kernel cannot use the wholeop device; compute on the CPU");
  if (is_abandoned) {
    throw Error(
        "wholeop cannot be used in a forked child whose parent was using it at the fork. Use the "
        "'spawn' start method.");
  }
  if (depth == 0) acquire();
  ++depth;
}

Lock::~Lock() {
  if (--depth == 0) mutex.unlock();
}

EngineLock::EngineLock() {
  if (engine_mutex.try_lock()) return;
  const Unlocked unlocked;  // The engine's holder needs the Lock to finish.
  runtime::host().yield_during([] { engine_mutex.lock(); });
}

EngineLock::~EngineLock() { engine_mutex.unlock(); }

Unlocked::Unlocked() : depth_(std::exchange(depth, 0)) { mutex.unlock(); }

Unlocked::~Unlocked() {
  acquire();
  depth = depth_;
}

std::uint64_t Lock::turn() { return turns; }

}  // namespace wholeop::trace
