// Users' kernels, which python/wholeop/_kernels keeps.
#pragma once

#include <pybind11/pybind11.h>

#include <exception>
#include <vector>

#include "ir/kernel.h"

namespace wholeop::bindings {

void define_user_kernels(pybind11::module_& module);

/// Users' kernels from the latest, and then the built-in ones. The caller holds either lock.
const std::vector<ir::Kernel>& all_kernels();

/// Makes a Python kernel that raises give zeros, so that the program runs to its end. The caller
/// holds the GIL.
void go_on_after_kernel_exceptions(bool goes_on);
/// What a Python kernel raised since this was last called, if any did. The caller holds the GIL.
std::exception_ptr take_kernel_exception();

}  // namespace wholeop::bindings
