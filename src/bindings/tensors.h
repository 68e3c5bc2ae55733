// Python's tensors, for a module that does not link libtorch_python. The caller holds the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "device/backend/addresses.h"

namespace wholeop::bindings {

bool is_tensor(pybind11::handle value);
/// Whether it is a Tensor or a Parameter, and of no subclass. The handle may be null.
bool is_plain_tensor(pybind11::handle value);
device::TensorAddress address_of(pybind11::handle tensor);

void define_tensors(pybind11::module_& module);

}  // namespace wholeop::bindings
