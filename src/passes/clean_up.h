// Removes what a module does not use.
#pragma once

#include "ir/module.h"

namespace wholeop::passes {

/// Drops ops whose results are unread, and decompositions that no composite names.
void clean_up(ir::Module& module);

}  // namespace wholeop::passes
