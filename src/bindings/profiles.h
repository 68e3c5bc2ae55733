// Lets the compiler ask a Python profile what becomes of each composite.
#pragma once

#include <pybind11/pybind11.h>

#include "compiler/foreign/parsed_module.h"

namespace wholeop::bindings {

void apply_profile(compiler::ParsedModule& parsed, const pybind11::object& profile);

}  // namespace wholeop::bindings
