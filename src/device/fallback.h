// Runs an op with eager PyTorch on the CPU.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <string>
#include <string_view>

namespace wholeop::device {

/// Input that eager rejects raises eager's own error, in strict mode too.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack, std::string_view reason);

/// Counts a fallback, and warns the first time for each op. In strict mode it throws instead.
void report_fallback(const std::string& name, std::string_view reason);

}  // namespace wholeop::device
