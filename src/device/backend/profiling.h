// Events for torch.profiler. This header includes nothing from torch.
#pragma once

#include <memory>
#include <string_view>

namespace wholeop::device {

/// An event lasts as long as this lives. It is null if nobody is profiling.
using Span = std::shared_ptr<void>;

/// Whether anything would see a range that `record_function` marks.
bool is_profiled();
/// "wholeop::<name>", on the calling thread.
Span profiled(std::string_view name);
/// "wholeop::run". Meanwhile, kernels on any thread report to the calling thread's profiler.
Span profiled_run();
/// "wholeop::kernel::<name>"
Span profiled_kernel(std::string_view name);

}  // namespace wholeop::device
