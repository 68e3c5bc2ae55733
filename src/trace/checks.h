// Records ops that eager refuses for some values, such as indices. The caller holds the Lock.
#pragma once

#include <functional>
#include <vector>

#include "trace/value.h"

namespace wholeop::trace {

/// As record, and sees to it that an index out of range raises. Where it can, it raises here, as
/// eager does. Reading indices that depend on pending floating-point work would split the step, so
/// the program checks those, and all other requirements, whether or not the results are used.
///
/// `gather` gives the operands. It is called again if reading the indices let other threads record.
std::vector<ValueRef> record_checked(const ops::CallRef& call,
                                     const std::function<std::vector<ValueRef>()>& gather);

}  // namespace wholeop::trace
