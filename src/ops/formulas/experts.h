// A mixture of experts, built on grouped products that a target may supply.
#pragma once

#include "ops/formulas/grouped_products.h"

namespace wholeop::ops {

/// The results of the entries of these names.
Values experts(Context& op, const GroupedProducts& products);
Values experts_backward(Context& op, const GroupedProducts& products);

}  // namespace wholeop::ops
