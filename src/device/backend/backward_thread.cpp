#include "device/backend/backward_thread.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>

namespace wholeop::device {
namespace {

using torch::autograd::Engine;

std::atomic<bool> is_wanted = false;
std::atomic<bool> was_left_out = false;

/// Names the engine's protected members.
struct Inside : Engine {
  static bool has_counted(Engine& engine) {
    return engine.*&Inside::thread_pool_shared_ != nullptr;
  }

  static void start_missing_threads(Engine& engine) {
    if ((engine.*&Inside::device_ready_queues_).empty()) (engine.*&Inside::start_device_threads)();
  }
};

}  // namespace

int devices_for_autograd() noexcept {
  if (is_wanted) return 1;
  was_left_out = true;
  return 0;
}

void want_backward_thread() {
  // A second thread would cost a handover for each pass, and start a second team of OpenMP threads.
  // With more of those than cores, none waits actively any more, and each parallel op is slowed.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  static const bool once [[maybe_unused]] = [] {
    is_wanted = true;
    Engine& engine = Engine::get_default_engine();
    // A forked child has a new engine, which will never count if its parent's did.
    if (!was_left_out && !Inside::has_counted(engine)) return true;
    try {
      // Uses up PyTorch's own count, which would hang if it came after ours.
      engine.initialize_device_threads_pool();
    } catch (const c10::Error&) {
      return true;  // This is a fork of a process with such threads, as backward will report.
    }
    Inside::start_missing_threads(engine);
    return true;
  }();
}

}  // namespace wholeop::device
