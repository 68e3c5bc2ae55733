// Recording a step for an export, and running one that was loaded.
#pragma once

#include <pybind11/pybind11.h>

namespace wholeop::bindings {

void define_exports(pybind11::module_& module);

}  // namespace wholeop::bindings
