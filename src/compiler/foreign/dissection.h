// Takes the main function of one of our modules apart, to test a backend op by op.
#pragma once

#include <cstddef>
#include <vector>

#include "compiler/foreign/parsed_module.h"

namespace wholeop::compiler {

/// The same ops and arguments, with these values as its results. It donates nothing.
ParsedModule tapped(ParsedModule parsed, const std::vector<ir::ValueId>& values);

/// Only the ops at these places, and the constants that they read. Each other operand of each is an
/// argument. Its results are `values`, which those ops give.
ParsedModule isolated(ParsedModule parsed, const std::vector<std::size_t>& places,
                      const std::vector<ir::ValueId>& values);

}  // namespace wholeop::compiler
