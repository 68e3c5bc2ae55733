// Reads constants, as we or MLIR have printed them.
#pragma once

#include <optional>

#include "ir/stablehlo.h"

namespace wholeop::compiler {

/// Absent unless the op is a constant with no dimensions, of a bool, an integer that an int64
/// holds, a float32 or a float64.
std::optional<ir::Number> scalar_in(const ir::Function& function, const ir::Op& op);

}  // namespace wholeop::compiler
