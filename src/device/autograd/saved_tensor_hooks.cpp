#include "device/autograd/saved_tensor_hooks.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>

#include "runtime/per_thread.h"

namespace wholeop::device {
namespace {

Hooks (*judge)(void*) = nullptr;

struct LastHooks {
  std::uint64_t next_node;
};

}  // namespace

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

Hooks saved_tensor_hooks() {
  if (!has_saved_tensor_hooks()) return Hooks::None;
  const c10::SafePyObject& pack = at::SavedTensorDefaultHooks::get_tls_state().stack.top().first;
  return judge == nullptr ? Hooks::Unknown : judge(pack.ptr(&pack.pyinterpreter()));
}

bool hooks_may_change_tensors() { return saved_tensor_hooks() == Hooks::Unknown; }

void notice_saved_tensor_hooks() {
  if (has_saved_tensor_hooks())
    runtime::per_thread<LastHooks>().next_node = at::sequence_number::peek();
}

std::uint64_t first_node_without_hooks() { return runtime::per_thread<LastHooks>().next_node; }

void set_hook_judge(Hooks (*kind_of)(void*)) { judge = kind_of; }

}  // namespace wholeop::device
