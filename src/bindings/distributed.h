// Collectives and shards.
#pragma once

#include <pybind11/pybind11.h>

namespace wholeop::bindings {

void define_distributed(pybind11::module_& module);

}  // namespace wholeop::bindings
