// Makes a module that we have lowered shorter, for those who read it or match on it.
#pragma once

#include "ir/module.h"

namespace wholeop::compiler {

/// Merges equal small ops, joins reshapes and transposes, converts constants, and drops ops that
/// change nothing, such as `x * 1`. No value changes, and composites and products stay as they are.
/// It leaves dead ops behind.
void simplify(ir::Module& module);

}  // namespace wholeop::compiler
