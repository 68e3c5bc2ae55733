// The error and gamma functions, and their kin.
#include "ops/catalogue.h"
#include "ops/formulas.h"

namespace wholeop::ops {

WHOLEOP_COMPOSITE(erf, 1) { return erf(op.tensor("self")); }

}  // namespace wholeop::ops
