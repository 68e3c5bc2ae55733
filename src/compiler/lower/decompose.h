// Replaces composites by their decompositions.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace wholeop::compiler {

/// Takes a composite, the origin that it has where it is to be inlined, and the function that it is
/// from.
using Decomposes = std::function<bool(const ir::Op&, std::size_t origin, const ir::Function&)>;

/// Inlines the selected composites of `function`. What is inlined takes the composite's origin and
/// location, and is offered to `selected` in turn.
void decompose(const ir::Module& module, ir::Function& function, const Decomposes& selected);

/// The ops of `body`, as ops of `function` that take and give what `op` does.
std::vector<ir::Op> spell_out(const ir::Builder::Body& body, const ir::Op& op,
                              ir::Function& function);

}  // namespace wholeop::compiler
