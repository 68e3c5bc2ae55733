// Whether a program will get its memory, asked before it overwrites anything.
#pragma once

#include <vector>

#include "ir/module.h"

namespace wholeop::interpreter {

/// No less than interpreting a module's main function allocates at once, in bytes.
double peak_bytes(const ir::Module& module);

/// Whether malloc gives blocks of all these sizes at once. They are freed untouched.
bool can_allocate(const std::vector<double>& sizes);

}  // namespace wholeop::interpreter
