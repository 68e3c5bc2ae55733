// Reads the groups and the state of a torch.optim optimizer.
#pragma once

#include <pybind11/pybind11.h>

namespace wholeop::bindings {

void define_optimizers(pybind11::module_& module);

}  // namespace wholeop::bindings
