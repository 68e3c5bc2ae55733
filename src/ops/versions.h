// Which version of a composite a call is emitted as. It is the earliest that has the call's
// meaning, so the kernels, profiles and compilers that know only that version still take it.
#pragma once

#include <string>
#include <vector>

#include "ops/call.h"

namespace wholeop::ops {

/// Says which operands, attributes and results came with a version. A call with none of them means
/// what it did in the version before.
bool extend_by(const std::string& entry, int version, std::vector<std::string> names);

int version_of(const Call& call);

}  // namespace wholeop::ops
