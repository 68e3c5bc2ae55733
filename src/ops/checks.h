// Tests, inside a program, for values that eager would refuse. They lie outside the composite.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "ops/context.h"

namespace wholeop::ops {

/// A bound on indices, or else a requirement with its message.
struct Check {
  std::optional<Bound> bound;
  std::string message;
};

struct EmittedCheck {
  Check check;
  /// Two int64 values: whether the check failed, and for a bound an index that is outside it.
  Value flag;
};

std::vector<EmittedCheck> emit_checks(ir::Builder& builder, const Call& call,
                                      const Values& operands);

/// Whether the call has checks, beyond its entry's `bounds`, that depend on a tensor's values.
bool has_value_checks(const Call& call);

}  // namespace wholeop::ops
