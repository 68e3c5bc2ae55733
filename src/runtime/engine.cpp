#include "runtime/engine.h"

#include <algorithm>

#include "runtime/error.h"

namespace wholeop::runtime {
namespace {

// Never destroyed: tensors can outlive static destructors.
Engine* installed = nullptr;

}  // namespace

const targets::Target& Engine::target() {
  if (target_ == nullptr) target_ = &targets::target_for(platform());
  return *target_;
}

void install_engine(std::unique_ptr<Engine> engine) { installed = engine.release(); }

Engine& engine() {
  if (installed == nullptr) throw Error("wholeop has no engine; import the wholeop package");
  return *installed;
}

bool has_users_kernels() { return std::ranges::any_of(engine().kernels(), &ir::Kernel::is_users); }

}  // namespace wholeop::runtime
