// Turns a call into StableHLO: plain ops for a primitive, a composite for the rest.
#pragma once

#include <map>

#include "ops/context.h"

namespace wholeop::ops {

/// `constants` is as for Context.
Values emit(ir::Builder& builder, const Call& call, const Values& operands,
            std::map<std::size_t, ir::Number> constants = {});

/// As a composite, even if it is a primitive. That has version 0, and only kernel selection sees
/// it.
Values emit_whole(ir::Builder& builder, const Call& call, const Values& operands);

/// The call's own, and the names of its operands and results where those can vary.
ir::Attributes composite_attributes(const Call& call);

/// A module whose main function is `call` alone. Throws std::logic_error if the call is ill formed.
ir::Module emit_alone(const Call& call);

}  // namespace wholeop::ops
