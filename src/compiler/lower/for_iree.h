// Steers an exported module around faults of IREE. No value changes.
#pragma once

#include "ir/module.h"

namespace wholeop::compiler {

/// For a module that is simplified, since that would undo it.
void steer_around_iree(ir::Module& module);

}  // namespace wholeop::compiler
