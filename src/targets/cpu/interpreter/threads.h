// The interpreter works on PyTorch's threads. This header includes nothing from torch.
#pragma once

#include <cstdint>
#include <functional>

namespace wholeop::interpreter {

/// Calls `work` on up to that many at once.
void on_threads(std::int64_t count, const std::function<void()>& work);
/// Calls `body(begin, end)` for each `grain` of the numbers below `count`.
void for_each_chunk(std::int64_t count, std::int64_t grain,
                    const std::function<void(std::int64_t, std::int64_t)>& body);

/// At the start of a run.
void forget_threads();
/// Readies the cores that the last step's runs worked on, as kernels::Loops::wake describes.
void wake_threads();

}  // namespace wholeop::interpreter
