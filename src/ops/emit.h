// Turns a call into StableHLO: plain ops for a primitive, a composite for the rest.
#pragma once

#include <map>

#include "ops/context.h"

namespace wholeop::ops {

/// `constants` is as for Context.
Values emit(ir::Builder& builder, const Call& call, const Values& operands,
            std::map<std::size_t, ir::Number> constants = {});

/// A module whose main function is `call` alone. Throws std::logic_error if the call is ill formed.
ir::Module emit_alone(const Call& call);

}  // namespace wholeop::ops
