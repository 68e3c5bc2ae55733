// Gives composites from earlier releases the signatures that they have today.
#pragma once

#include "compiler/foreign/parsed_module.h"

namespace wholeop::compiler {

void upgrade(ParsedModule& parsed);

/// Only those that a kernel may take. A user's kernel that takes the old version gets that.
void upgrade_for_kernels(ParsedModule& parsed, const ParsedModule::Chooses& chooses,
                         const Destination& destination);

}  // namespace wholeop::compiler
