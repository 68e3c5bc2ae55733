// Watches the ops that idioms are spelled in, above autograd, so that a raised idiom's backward
// pass is a composite too.
#pragma once

#include <torch/library.h>

#include <functional>
#include <string>

namespace wholeop::device::raising {

using Kernel =
    std::function<void(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*)>;

/// By the overload's name, such as "aten::mul.Tensor".
bool is_watched(const std::string& name);

/// Inference mode skips autograd, so there the device's own kernel for such an op does the
/// watching.
torch::CppFunction watched_in_inference(const std::string& name, Kernel kernel);

/// Called once, after the catalogue has been registered.
void start_watching();

}  // namespace wholeop::device::raising
