#include "targets/cpu/interpreter/blocks.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <pthread.h>

#include <atomic>
#include <bit>
#include <cstdint>
#include <mutex>
#include <new>
#include <unordered_map>

namespace wholeop::interpreter {
namespace {

constexpr size_t kLarge = 1U << 18U;
/// No machine has this much, and rounding must not overflow.
constexpr size_t kTooLarge = 1UL << 60U;

std::atomic<bool> rounds_all = false;

int& open_scopes() {
  thread_local int count = 0;
  return count;
}

bool is_rounded(size_t bytes) { return kLarge <= bytes && bytes < kTooLarge; }

class RoundingAllocator final : public c10::Allocator {
 public:
  /// Installs it, once.
  static RoundingAllocator& instance() {
    static auto& installed = *new RoundingAllocator;
    return installed;
  }

  c10::DataPtr allocate(size_t bytes) override {
    // Only PyTorch's own allocator reports to its profiler.
    if (!is_rounded(bytes) ||
        (open_scopes() == 0 && (!rounds_all || c10::memoryProfilingEnabled())))
      return former_->allocate(bytes);
    auto* const block =
        static_cast<std::byte*>(::operator new(block_size(bytes) + c10::gAlignment, std::nothrow));
    if (block == nullptr) return former_->allocate(bytes);
    std::byte* const data =
        block + (c10::gAlignment - reinterpret_cast<std::uintptr_t>(block) % c10::gAlignment);
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(data, block);
    return {data, data, &release, c10::kCPU};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  RoundingAllocator() {
    c10::SetCPUAllocator(this);
    // A data loader's worker must not start with the mutex held by a thread that it lacks.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  /// oneDNN keeps only the address, and brings back those of both allocators.
  static void release(void* data) {
    RoundingAllocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    if (const auto found = self.blocks_.extract(data)) {
      ::operator delete(found.mapped());
    } else {
      self.former_->raw_deallocate(data);
    }
  }

  c10::Allocator* former_ = c10::GetCPUAllocator();
  std::mutex mutex_;
  /// By the aligned address that was given out.
  std::unordered_map<void*, void*> blocks_;
};

}  // namespace

size_t block_size(size_t bytes) {
  if (!is_rounded(bytes)) return bytes;
  const size_t step = std::bit_floor(bytes) / 8;
  return (bytes + step - 1) & ~(step - 1);
}

void round_all_tensors() {
  RoundingAllocator::instance();
  rounds_all = true;
}

RoundingScope::RoundingScope() {
  RoundingAllocator::instance();
  ++open_scopes();
}

RoundingScope::~RoundingScope() { --open_scopes(); }

}  // namespace wholeop::interpreter
