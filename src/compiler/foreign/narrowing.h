// For backends that have no 64-bit integers.
#pragma once

#include "compiler/foreign/parsed_module.h"

namespace wholeop::compiler {

/// Makes each i64 an i32, in the module's arguments and results too. Those hold indices and counts,
/// which must fit. A ui64 holds the key of random numbers, and becomes a pair of ui32 that gives
/// the same bits. Throws BadModule for an op or a constant that needs more.
void narrow_integers(ParsedModule& parsed);

}  // namespace wholeop::compiler
