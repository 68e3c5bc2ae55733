// Modules that are parsed, recorded for an export, or loaded from one.
#pragma once

#include <pybind11/pybind11.h>

namespace wholeop::bindings {

void define_modules(pybind11::module_& module);

}  // namespace wholeop::bindings
