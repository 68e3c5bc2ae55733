// A matrix product is a `dot_general` and no composite. Kernels and profiles know it as `mm`.
#pragma once

#include "compiler/foreign/parsed_module.h"

namespace wholeop::compiler {

/// In the entries, makes each plain or batched matrix product a `composite.mm` of version 0. Its
/// operands are transposed outside it, and its result is rounded to their type inside.
void name_products(ParsedModule& parsed);

/// Puts back the ops of each that is still there.
void unname_products(ParsedModule& parsed);

}  // namespace wholeop::compiler
