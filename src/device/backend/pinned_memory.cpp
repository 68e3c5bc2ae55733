#include "device/backend/pinned_memory.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <cstdint>
#include <map>
#include <mutex>

namespace wholeop::device {
namespace {

struct Blocks {
  std::mutex mutex;
  /// The size of each, by its address.
  std::map<std::uintptr_t, size_t> sizes;
};

Blocks& blocks() {
  // Never destroyed, since tensors can outlive static destructors.
  static auto& instance = *new Blocks;
  return instance;
}

void release_pinned(void* data) {
  {
    const std::scoped_lock lock(blocks().mutex);
    blocks().sizes.erase(reinterpret_cast<std::uintptr_t>(data));
  }
  c10::free_cpu(data);
}

class PinnedAllocator final : public at::HostAllocator {
 public:
  PinnedAllocator() {
    // One data loader forks its workers while another's thread is pinning a batch.
    const auto unlock = [] { blocks().mutex.unlock(); };
    pthread_atfork([] { blocks().mutex.lock(); }, unlock, unlock);
    at::setHostAllocator(c10::DeviceType::PrivateUse1, this);
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    const std::scoped_lock lock(blocks().mutex);
    if (data != nullptr) blocks().sizes[reinterpret_cast<std::uintptr_t>(data)] = bytes;
    return {data, data, &release_pinned, c10::Device(c10::kCPU)};
  }

  void copy_data(void* dest, const void* src, size_t count) const override {
    default_copy_data(dest, src, count);
  }

  // A copy has finished when it returns, and nothing is cached.
  bool record_event(void* data, void* /*context*/, c10::Stream /*stream*/) override {
    return is_pinned(data);
  }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static auto* const instance = new PinnedAllocator;
  return instance;
}

bool is_pinned(const void* address) {
  const auto place = reinterpret_cast<std::uintptr_t>(address);
  const std::scoped_lock lock(blocks().mutex);
  auto block = blocks().sizes.upper_bound(place);
  if (block == blocks().sizes.begin()) return false;
  --block;
  return place - block->first < block->second;
}

}  // namespace wholeop::device
