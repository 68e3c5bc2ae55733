// Keeps an ATen call for the interpreter.
#pragma once

#include <memory>

#include "device/record/plan.h"

namespace wholeop::device {

/// Null if the CPU has no such op, or would draw other random numbers.
std::shared_ptr<const ops::Original> make_original(const Binding& binding, Arguments arguments,
                                                   const Plan& plan);

}  // namespace wholeop::device
