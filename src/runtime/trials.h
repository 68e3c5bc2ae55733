// Tries a kernel beside its decomposition before its first use. The caller holds the EngineLock.
#pragma once

#include <string>

#include "ir/module.h"

namespace wholeop::runtime {

/// Why the kernel must not be used on this device, or nothing. `trial` is as for an ir::KernelCall.
/// Each is run once in a process, and the user is warned of one that fails.
std::string doubt(const std::string& composite, const ir::Module& trial);

}  // namespace wholeop::runtime
