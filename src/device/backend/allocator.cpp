// Gives each of PyTorch's storages a trace::Storage, and counts them for torch.accelerator.
#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <memory>

#include "device/backend/backward_thread.h"
#include "device/backend/tensor.h"
#include "runtime/engine.h"

namespace wholeop::device {
namespace {

/// Needs no lock, since a storage may die on any thread and in a forked child.
class Counter {
 public:
  void add(std::int64_t amount) {
    const std::int64_t now = (added_ += amount) - removed_;
    std::int64_t peak = peak_;
    while (now > peak && !peak_.compare_exchange_weak(peak, now)) continue;
  }

  void remove(std::int64_t amount) { removed_ += amount; }

  void reset_peak() { peak_ = current(); }
  void reset_totals() {
    added_before_ = added_.load();
    removed_before_ = removed_.load();
  }

  [[nodiscard]] c10::CachingAllocator::StatArray stats() const {
    c10::CachingAllocator::StatArray pools;
    pools[static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE)] = {
        .current = current(),
        .peak = peak_,
        .allocated = added_ - added_before_,
        .freed = removed_ - removed_before_};
    return pools;
  }

 private:
  [[nodiscard]] std::int64_t current() const {
    const std::int64_t removed = removed_;
    return added_ - removed;
  }

  std::atomic<std::int64_t> peak_ = 0;
  std::atomic<std::int64_t> added_ = 0;
  std::atomic<std::int64_t> removed_ = 0;
  std::atomic<std::int64_t> added_before_ = 0;
  std::atomic<std::int64_t> removed_before_ = 0;
};

// Of the living storages, computed or pending. They stand in where the device tells nothing.
Counter storage_count;
Counter storage_bytes;

struct Context : trace::Storage {
  using Storage::Storage;
  /// Stands for PyTorch's storage among its owners.
  std::shared_ptr<trace::Storage> self;
};

void release(void* opaque) {
  const auto storage = std::move(static_cast<Context*>(opaque)->self);
  storage_count.remove(1);
  storage_bytes.remove(storage->bytes());
}

class Allocator final : public c10::DeviceAllocator {
 public:
  // PyTorch and its libraries tell storages apart by address, so each gets a range of its own.
  // The ranges lie where no memory can be mapped: reading one faults instead of giving garbage.
  c10::DataPtr allocate(size_t bytes) override {
    want_backward_thread();
    constexpr std::uintptr_t kAlignment = 64;
    const std::uintptr_t address = next_.fetch_add((bytes / kAlignment + 1) * kAlignment);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    void* data = bytes == 0 ? nullptr : reinterpret_cast<void*>(address);
    storage_count.add(1);
    storage_bytes.add(static_cast<std::int64_t>(bytes));
    auto made = std::make_shared<Context>(bytes);
    Context* const context = made.get();
    context->self = std::move(made);
    return {data, context, &release, kDevice};
  }

  void copy_data(void* /*dest*/, const void* /*src*/, size_t /*count*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "wholeop tensors have no memory that the host can address");
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*index*/) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation = stats.segment = stats.active = storage_count.stats();
    stats.allocated_bytes = stats.reserved_bytes = stats.active_bytes = stats.requested_bytes =
        storage_bytes.stats();
    if (const auto real = runtime::engine().memory_in_use()) {
      const auto [now, peak, reserved] = *real;
      constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
      stats.allocated_bytes[kAll].current = stats.active_bytes[kAll].current = now;
      stats.allocated_bytes[kAll].peak = stats.active_bytes[kAll].peak = peak;
      stats.reserved_bytes[kAll].current = stats.reserved_bytes[kAll].peak = reserved;
    }
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*index*/) override {
    return locked([] { return runtime::engine().free_and_total_bytes(); });
  }

  void resetAccumulatedStats(c10::DeviceIndex /*index*/) override {
    storage_count.reset_totals();
    storage_bytes.reset_totals();
  }

  void resetPeakStats(c10::DeviceIndex /*index*/) override {
    storage_count.reset_peak();
    storage_bytes.reset_peak();
    runtime::engine().reset_peak_memory();
  }

 private:
  std::atomic<std::uintptr_t> next_{0x10F0'0000'0000'0000};
};

}  // namespace

c10::Allocator* allocator() {
  static auto* const instance = new Allocator;
  return instance;
}

trace::Storage& storage_of(const c10::Storage& storage) {
  auto* context = storage.data_ptr().cast_context<Context>(&release);
  TORCH_CHECK(context != nullptr,
              "wholeop tensors have no memory that the host can address. To store one, use "
              "torch.save, or move it to the CPU first.");
  return *context;
}

}  // namespace wholeop::device
