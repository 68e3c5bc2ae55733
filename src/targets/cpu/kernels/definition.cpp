#include "targets/cpu/kernels/definition.h"

#include "targets/cpu/kernels/loops.h"

namespace wholeop::kernels {
namespace {

Definitions& table() {
  static Definitions definitions;
  return definitions;
}

}  // namespace

Registration::Registration(std::string_view name, const Definition& definition) {
  table().emplace(name, definition);
}

const Definitions& local_definitions() { return table(); }

Exports local_exports() { return {&table(), &local_loops()}; }

/// The only symbol that a variant's library exports.
extern "C" [[gnu::visibility("default")]] void wholeop_kernel_exports(Exports* exports) {
  *exports = local_exports();
}

}  // namespace wholeop::kernels
