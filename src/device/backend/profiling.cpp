#include "device/backend/profiling.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <atomic>
#include <optional>
#include <string>
#include <thread>

namespace wholeop::device {
namespace {

struct Run;
/// Programs run one at a time.
std::atomic<const Run*> running = nullptr;

struct Run {
  explicit Run(Span span) : span(std::move(span)) { running = this; }
  ~Run() { running = nullptr; }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  Span span;
  /// A profiler belongs to the thread that started it, and to those that take on its state.
  at::ThreadLocalState state;
  std::thread::id thread = std::this_thread::get_id();
};

struct KernelSpan {
  std::optional<at::ThreadLocalStateGuard> state;
  Span span;
};

}  // namespace

bool is_profiled() { return at::hasCallbacks(); }

Span profiled(std::string_view name) {
  std::optional<at::StepCallbacks> callbacks =
      at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  if (!callbacks) return nullptr;
  const auto event = std::make_shared<at::RecordFunction>(std::move(*callbacks));
  const std::string full_name = "wholeop::" + std::string(name);
  event->before(std::string_view(full_name), c10::ArrayRef<const c10::IValue>());
  return event;
}

Span profiled_run() {
  Span span = profiled("run");
  return span ? std::make_shared<Run>(std::move(span)) : nullptr;
}

Span profiled_kernel(std::string_view name) {
  const Run* const run = running;
  if (run == nullptr) return nullptr;
  const auto kernel = std::make_shared<KernelSpan>();
  if (run->thread != std::this_thread::get_id()) kernel->state.emplace(run->state);
  kernel->span = profiled("kernel::" + std::string(name));
  return kernel;
}

}  // namespace wholeop::device
