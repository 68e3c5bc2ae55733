// What PyTorch asks of any accelerator: one device with one stream, whose work is in order.
#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "device/backend/backward_thread.h"
#include "device/backend/generator.h"
#include "device/backend/memory.h"
#include "device/backend/pinned_memory.h"
#include "device/backend/steps.h"
#include "device/backend/tensor.h"
#include "device/device.h"
#include "device/raising/watch.h"
#include "device/record/registrar.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace torch::autograd {
// Declared here because graph_task.h takes longer to compile than the rest of this file.
TORCH_API int get_current_graph_task_id();
}  // namespace torch::autograd

namespace wholeop::device {
namespace {

using Time = std::chrono::steady_clock::time_point;

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kDeviceType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(devices_for_autograd());
  }
  [[nodiscard]] c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override { check_device(device); }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}

  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    check_device(device);
    return kDevice;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const override { return stream(); }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device /*device*/) const override {
    return stream();
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream /*other*/) const override {
    return stream();
  }

  [[nodiscard]] c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream();
  }

  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device /*device*/,
                                                    bool /*is_urgent*/) const override {
    return stream();
  }

  [[nodiscard]] c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    std::uint64_t bits = 0;
    for (unsigned type = 0; type < static_cast<unsigned>(at::ScalarType::NumOptions); ++type) {
      if (supported_dtype(static_cast<at::ScalarType>(type))) bits |= std::uint64_t{1} << type;
    }
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = bits;
    return capability;
  }

  // An event that is timed runs the pending work, and holds the time when that ended. Others
  // hold a time too, since PyTorch 2.16 does not wait for an event that holds nothing.
  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex index,
              c10::EventFlag flag) const override {
    // This bit is BACKEND_DEFAULT in PyTorch 2.13, and later TIMING, which others may join.
    constexpr unsigned kTiming = 1;
    if ((static_cast<unsigned>(flag) & kTiming) != 0) synchronizeDevice(index);
    destroyEvent(*event, index);
    *event = new Time(Time::clock::now());
  }

  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Time*>(event);
  }

  double elapsedTime(void* start, void* end, c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "both events must be timed and recorded");
    const auto elapsed = *static_cast<Time*>(end) - *static_cast<Time*>(start);
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  // Reading a value runs what it needs, so nobody can tell pending work from finished work.
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  [[nodiscard]] bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { synchronizeDevice(0); }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { synchronizeDevice(0); }

  void synchronizeDevice(c10::DeviceIndex /*index*/) const override {
    locked([] {
      trace::sync();
      trace::wait();
    });
  }

 private:
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kDevice); }
};

class DeviceHooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }

  [[nodiscard]] const at::Generator& getDefaultGenerator(
      c10::DeviceIndex /*index*/) const override {
    return default_generator();
  }

  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*index*/) const override {
    return make_generator();
  }

  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return 1; }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return 0; }
  [[nodiscard]] at::Device getDeviceFromPtr(void* /*data*/) const override { return kDevice; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator();
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

bool wants_determinism() { return at::globalContext().deterministicAlgorithms(); }

void install() {
  // Never destroyed, since tensors can outlive static destructors.
  static auto* const guard = new Guard;
  static auto* const hooks = new DeviceHooks;
  static const c10::impl::DeviceGuardImplRegistrar registrar(kDeviceType, guard);
  at::RegisterPrivateUse1HooksInterface(hooks);
  c10::SetAllocator(kDeviceType, allocator());
  pinned_allocator();
  trace::recording().in_backward = [] {
    return torch::autograd::get_current_graph_task_id() != -1;
  };
  trace::recording().tracks_gradients = &c10::GradMode::is_enabled;
  trace::recording().lane_for = &lane_for;
  register_catalogue();
  raising::start_watching();
}

}  // namespace wholeop::device
