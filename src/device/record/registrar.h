// Gives PyTorch's dispatcher a recorder for each overload that the catalogue covers.
#pragma once

#include <string>

namespace wholeop::device {

void register_catalogue();

class PlanCache;
/// For an overload as its entry names it, such as "mm" or "sum.dim_IntList".
PlanCache& plans_of(const std::string& aten);

}  // namespace wholeop::device
