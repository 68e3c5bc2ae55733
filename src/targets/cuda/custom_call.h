// A call of something that XLA's CUDA plugin knows by name.
#pragma once

#include <string>
#include <vector>

#include "ir/builder.h"

namespace wholeop::cuda {

/// Its operands are in row-major order. `result_orders` lists each result's dimensions from the
/// innermost; without it they are in row-major order too.
ir::Values custom_call(const std::string& target, const ir::Values& operands,
                       const std::vector<ir::Type>& results, const ir::Attribute& config,
                       std::vector<ir::Dims> result_orders = {});

}  // namespace wholeop::cuda
