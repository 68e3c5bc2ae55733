#include "targets/cpu/kernels/handler.h"

#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/timing.h"
#include "targets/cpu/kernels/variants.h"
#include "xla/ffi/api/ffi.h"

namespace wholeop::kernels {
namespace {

namespace ffi = xla::ffi;

template <typename T>
T checked(ffi::ErrorOr<T> value) {
  if (value.has_error()) throw std::invalid_argument(value.error().message());
  return *value;
}

Output array_of(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), buffer.element_type() == ffi::DataType::BF16};
}

class XlaCall final : public Call {
 public:
  XlaCall(ffi::ThreadPool& pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
          ffi::Dictionary config)
      : pool_(pool), operands_(operands), results_(results), config_(config) {}

  [[nodiscard]] bool has(std::string_view name) const override { return config_.contains(name); }
  [[nodiscard]] bool flag(std::string_view name) const override {
    return checked(config_.get<bool>(name));
  }
  [[nodiscard]] std::int64_t integer(std::string_view name) const override {
    return checked(config_.get<std::int64_t>(name));
  }
  [[nodiscard]] double real(std::string_view name) const override {
    return checked(config_.get<double>(name));
  }
  [[nodiscard]] std::span<const std::int64_t> integers(std::string_view name) const override {
    const auto values = checked(config_.get<ffi::Span<const std::int64_t>>(name));
    return {values.begin(), values.size()};
  }
  [[nodiscard]] std::int64_t threads() const override {
    return std::max<std::int64_t>(pool_.num_threads(), 1);
  }

  [[nodiscard]] Input input(std::string_view name) const override {
    const std::string key = operand_key(name);
    if (!config_.contains(key)) return {};
    const auto place = integers(key);
    return array_of(checked(operands_.get<ffi::AnyBuffer>(place[0]))) + place[1];
  }
  [[nodiscard]] Output output(std::string_view name) const override {
    const std::string key = result_key(name);
    if (!config_.contains(key)) return {};
    return array_of(*checked(results_.get<ffi::AnyBuffer>(integer(key))));
  }

 protected:
  // Every thread of the pool may be inside a kernel, so a scheduled task may not start until this
  // call has returned. The caller therefore claims chunks too, and waits only for chunks that a
  // running thread has claimed. A late task finds none left and never touches `function`.
  void run_chunks(std::int64_t chunks, const ChunkFunction& function) const override {
    if (chunks == 1) {
      function(0);
      return;
    }
    struct Progress {
      std::atomic<std::int64_t> claimed = 0;
      std::atomic<std::int64_t> finished = 0;
      std::atomic<bool> is_out_of_memory = false;
    };
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, chunks, &function, mode = float_mode()] {
      const InFloatMode kernels_mode(mode);
      for (auto chunk = progress->claimed++; chunk < chunks; chunk = progress->claimed++) {
        try {
          function(chunk);
        } catch (const std::bad_alloc&) {
          progress->is_out_of_memory = true;
        }
        ++progress->finished;
      }
    };
    const std::int64_t threads = std::min(chunks, pool_.num_threads());
    for (std::int64_t thread = 1; thread < threads; ++thread) pool_.Schedule([work] { work(); });
    work();
    // At most one chunk's time remains, and waking from a sleep would add to it.
    while (progress->finished < chunks) std::this_thread::yield();
    if (progress->is_out_of_memory) throw std::bad_alloc();
  }

 private:
  ffi::ThreadPool& pool_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary config_;
};

ffi::Error run(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
               ffi::Dictionary config) {
  try {
    const auto name = checked(config.get<std::string_view>(kKernelAttribute));
    const Definitions& definitions = active_definitions();
    const auto found = definitions.find(name);
    if (found == definitions.end()) {
      return ffi::Error::InvalidArgument("wholeop has no kernel named " + std::string(name));
    }
    const Stopwatch stopwatch(account_of(name));
    found->second.run(XlaCall(pool, operands, results, config));
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("a wholeop kernel failed: ") + error.what());
  }
}

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame) {
  // Never destroyed, since XLA's threads may outlive static destructors.
  static const auto* const handler = ffi::Ffi::Bind()
                                         .Ctx<ffi::ThreadPool>()
                                         .RemainingArgs()
                                         .RemainingRets()
                                         .Attrs()
                                         .To(run)
                                         .release();
  return handler->Call(frame);
}

}  // namespace

void* ffi_handler() { return reinterpret_cast<void*>(&handle); }

}  // namespace wholeop::kernels
