#include "trace/lock.h"

#include <pthread.h>

#include <mutex>
#include <utility>

#include "runtime/host.h"
#include "runtime/per_thread.h"

namespace wholeop::trace {
namespace {

using runtime::Error;

std::mutex mutex;
std::recursive_mutex engine_mutex;
/// In a forked child: a thread that no longer exists holds a mutex, and left its work half done.
bool is_abandoned = false;

struct Holding {
  int depth;
  bool is_in_kernel;
};

Holding& holding() { return runtime::per_thread<Holding>(); }

void check_mutex_after_fork() {
  is_abandoned = !std::unique_lock(mutex, std::try_to_lock) ||
                 !std::unique_lock(engine_mutex, std::try_to_lock);
}

[[maybe_unused]] const int kWatchesForks =
    pthread_atfork(nullptr, nullptr, &check_mutex_after_fork);

}  // namespace

bool& in_kernel() { return holding().is_in_kernel; }

void Lock::acquire() {
  if (!mutex.try_lock()) runtime::host().yield_during([] { mutex.lock(); });
  ++turns;
  ++scopes;
}

Lock::Lock() {
  auto& [depth, is_in_kernel] = holding();
  if (is_in_kernel) throw Error("a kernel cannot use the wholeop device; compute on the CPU");
  if (is_abandoned) {
    throw Error(
        "wholeop cannot be used in a forked child whose parent was using it at the fork. Use the "
        "'spawn' start method.");
  }
  if (depth == 0) acquire();
  ++depth;
  ++scopes;
}

Lock::~Lock() {
  ++scopes;
  if (--holding().depth == 0) mutex.unlock();
}

EngineLock::EngineLock() {
  if (engine_mutex.try_lock()) return;
  const Unlocked unlocked;  // The engine's holder needs the Lock to finish.
  runtime::host().yield_during([] { engine_mutex.lock(); });
}

EngineLock::~EngineLock() { engine_mutex.unlock(); }

Unlocked::Unlocked() : depth_(std::exchange(holding().depth, 0)) { mutex.unlock(); }

Unlocked::~Unlocked() {
  Lock::acquire();
  holding().depth = depth_;
}

}  // namespace wholeop::trace
