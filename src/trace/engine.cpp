#include "trace/engine.h"

#include <mutex>

#include "trace/error.h"

namespace wholeop::trace {
namespace {

// Never destroyed: tensors can outlive static destructors.
Engine* installed = nullptr;
std::recursive_mutex mutex;

}  // namespace

void install_engine(std::unique_ptr<Engine> engine) { installed = engine.release(); }

Engine& engine() {
  if (installed == nullptr) throw Error("wholeop has no engine; import the wholeop package");
  return *installed;
}

Lock::Lock() {
  if (!mutex.try_lock()) engine().yield_during([] { mutex.lock(); });
}

Lock::~Lock() { mutex.unlock(); }

}  // namespace wholeop::trace
