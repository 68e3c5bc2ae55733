// Writes a tile program as Triton's IR.
#pragma once

#include <string>
#include <vector>

#include "ir/module.h"

namespace wholeop::cuda {

/// `function` is what a TileProgram has built. The kernel takes a pointer to each operand, and then
/// to each result.
std::string triton_text(const std::string& name, const ir::Function& function,
                        const std::vector<ir::Type>& operands,
                        const std::vector<ir::Type>& results);

}  // namespace wholeop::cuda
