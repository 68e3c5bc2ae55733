// Records ops that take indices. The caller holds the Lock.
#pragma once

#include <vector>

#include "trace/value.h"

namespace wholeop::trace {

/// As record, and sees to it that an index out of range raises. Indices that came from the host
/// raise here, as in eager, so that a bad batch costs no state. Those computed on the device are
/// checked by the program.
std::vector<ValueRef> record_checked(const ops::CallRef& call, std::vector<ValueRef> operands);

}  // namespace wholeop::trace
