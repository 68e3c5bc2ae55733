#include "kernels/direct_call.h"

#include <atomic>
#include <string>

#include "kernels/definition.h"
#include "kernels/handler.h"
#include "kernels/timing.h"
#include "kernels/variants.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace wholeop::kernels {
namespace {

#ifdef __x86_64__
constexpr unsigned kFlushDenormals = 0x8040;  // In results, and in operands.
unsigned float_mode() { return _mm_getcsr(); }
void set_float_mode(unsigned mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr unsigned kFlushDenormals = 1U << 24U;
unsigned float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return static_cast<unsigned>(mode);
}
void set_float_mode(unsigned mode) { asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{mode})); }
#else
constexpr unsigned kFlushDenormals = 0;
unsigned float_mode() { return 0; }
void set_float_mode(unsigned /*mode*/) {}
#endif

class InFloatMode {
 public:
  explicit InFloatMode(unsigned mode) { set_float_mode(mode); }
  ~InFloatMode() { set_float_mode(before_); }
  InFloatMode(const InFloatMode&) = delete;
  InFloatMode& operator=(const InFloatMode&) = delete;

 private:
  unsigned before_ = float_mode();
};

class DirectCall final : public Call {
 public:
  DirectCall(const ir::Attributes& config, std::span<const Output> operands,
             std::span<const Output> results, Workers workers)
      : config_(config), operands_(operands), results_(results), workers_(workers) {}

  [[nodiscard]] bool flag(std::string_view name) const override {
    return ir::get(config_, name).as<bool>();
  }
  [[nodiscard]] std::int64_t integer(std::string_view name) const override {
    return ir::get(config_, name).as<std::int64_t>();
  }
  [[nodiscard]] double real(std::string_view name) const override {
    return ir::get(config_, name).as<double>();
  }
  [[nodiscard]] std::span<const std::int64_t> integers(std::string_view name) const override {
    return ir::get(config_, name).as<ir::DenseArray>().values;
  }
  [[nodiscard]] std::int64_t threads() const override { return workers_.count; }

  [[nodiscard]] Input input(std::string_view name) const override {
    const ir::Attribute* const found = ir::find(config_, operand_key(name));
    if (found == nullptr) return {};
    const auto& place = found->as<ir::DenseArray>().values;
    return operands_[place[0]] + place[1];
  }
  [[nodiscard]] Output output(std::string_view name) const override {
    const ir::Attribute* const found = ir::find(config_, result_key(name));
    return found == nullptr ? Output() : results_[found->as<std::int64_t>()];
  }

 protected:
  void run_chunks(std::int64_t chunks, const ChunkFunction& function) const override {
    std::atomic<std::int64_t> claimed = 0;
    const auto work = [&] {
      const InFloatMode flushed(callers_mode_ | kFlushDenormals);
      for (auto chunk = claimed++; chunk < chunks; chunk = claimed++) function(chunk);
    };
    if (chunks <= 1 || workers_.count == 1) {
      work();
    } else {
      // A thread that is started now would inherit the mode, and keep it for PyTorch's own ops.
      const InFloatMode restored(callers_mode_);
      workers_.run(std::min(chunks, workers_.count), work);
    }
  }

 private:
  const ir::Attributes& config_;
  std::span<const Output> operands_;
  std::span<const Output> results_;
  Workers workers_;
  unsigned callers_mode_ = float_mode();
};

}  // namespace

void call_directly(const ir::Attributes& config, std::span<const Output> operands,
                   std::span<const Output> results, Workers workers) {
  const auto& name = ir::get(config, kKernelAttribute).as<std::string>();
  const DirectCall call(config, operands, results, workers);
  // As on XLA's threads. Denormals would slow a kernel many times over.
  const InFloatMode flushed(float_mode() | kFlushDenormals);
  const Stopwatch stopwatch(name);
  active_definitions().at(name).run(call);
}

}  // namespace wholeop::kernels
