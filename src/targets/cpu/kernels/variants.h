// Finds the builds of the kernels that this CPU can run.
#pragma once

#include "targets/cpu/kernels/definition.h"

namespace wholeop::kernels {

/// The kernels of the selected variant.
const Definitions& active_definitions();
const Loops& active_loops();

}  // namespace wholeop::kernels
