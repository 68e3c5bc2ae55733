// Writes loops out, for a consumer that has no `while`.
#pragma once

#include "compiler/foreign/parsed_module.h"

namespace wholeop::compiler {

/// In the entries, unrolls each loop that counts from one constant up to another. A loop stays if
/// it would make the module too large.
void unroll_loops(ParsedModule& parsed);

}  // namespace wholeop::compiler
