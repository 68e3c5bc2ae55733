// One lock is held while ops are recorded, and another while a program is compiled and run.
#pragma once

#include <cstdint>

namespace wholeop::trace {

/// Guards this layer; it is recursive. Its holder may call Python, because no thread keeps the GIL
/// while it waits for either lock. Destructors in this layer never take it.
class Lock {
 public:
  Lock();
  ~Lock();
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  /// Changes whenever a thread comes to hold it.
  static std::uint64_t turn() { return turns; }
  /// Changes whenever one is made or ends.
  static std::uint64_t scope() { return scopes; }

 private:
  friend class Unlocked;

  static void acquire();

  static inline std::uint64_t turns = 0;
  static inline std::uint64_t scopes = 0;
};

/// Takes the Lock and the engine's, which guards the runtime and is recursive too. If it has to
/// wait for the engine, other threads record meanwhile.
class EngineLock {
 public:
  EngineLock();
  ~EngineLock();
  EngineLock(const EngineLock&) = delete;
  EngineLock& operator=(const EngineLock&) = delete;

 private:
  Lock lock_;
};

/// While it lives, the calling thread has let go of the Lock, however often it had taken it.
class Unlocked {
 public:
  Unlocked();
  ~Unlocked();
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  int depth_;
};

/// Whether the calling thread is in a user's kernel. The program that called it has the engine,
/// perhaps on another thread, so taking either lock throws.
bool& in_kernel();

}  // namespace wholeop::trace
