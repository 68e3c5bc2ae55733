// Replaces composites by their decompositions.
#pragma once

#include <functional>

#include "ir/module.h"

namespace wholeop::passes {

/// Inlines the selected composites of `function`. What is inlined takes the composite's origin,
/// and is offered to `selected` in turn.
void decompose(const ir::Module& module, ir::Function& function,
               const std::function<bool(const ir::Op&)>& selected);

}  // namespace wholeop::passes
