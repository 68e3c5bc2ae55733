// Which version of a composite a call is emitted as. It is the earliest that has the call's
// meaning, so the kernels, profiles and compilers that know only that version still take it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/call.h"

namespace wholeop::ops {

/// Whether a consumer that ignores a version's new attributes still has the call's meaning.
enum class Meaning : std::uint8_t { Changed, Kept };

/// Says which operands, attributes and results came with a version. A call with none of them means
/// what it did in the version before.
bool extend_by(const std::string& entry, int version, std::vector<std::string> names,
               Meaning meaning = Meaning::Changed);

/// Of a use that has the operands, attributes and results for which `has` is true.
int version_with(const Entry& entry, const std::function<bool(const std::string&)>& has);
int version_of(const Call& call);

/// Those that are emitted, from the oldest. With `plain`, up to the first that changes the meaning.
std::vector<int> versions_of(const Entry& entry, bool plain);

}  // namespace wholeop::ops
