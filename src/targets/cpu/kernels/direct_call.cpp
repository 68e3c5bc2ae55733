#include "targets/cpu/kernels/direct_call.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <string>

#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/handler.h"
#include "targets/cpu/kernels/variants.h"

namespace wholeop::kernels {

class Direct::Call final : public kernels::Call {
 public:
  Call(const Direct& use, std::span<const Output> operands, std::span<const Output> results,
       Workers workers)
      : use_(use), operands_(operands), results_(results), workers_(workers) {}

  [[nodiscard]] bool has(std::string_view name) const override {
    return find(use_.others_, name) != nullptr;
  }
  [[nodiscard]] bool flag(std::string_view name) const override { return get(name).as<bool>(); }
  [[nodiscard]] std::int64_t integer(std::string_view name) const override {
    return get(name).as<std::int64_t>();
  }
  [[nodiscard]] double real(std::string_view name) const override { return get(name).as<double>(); }
  [[nodiscard]] std::span<const std::int64_t> integers(std::string_view name) const override {
    return get(name).as<ir::DenseArray>().values;
  }
  [[nodiscard]] std::int64_t threads() const override { return workers_.count; }

  [[nodiscard]] Input input(std::string_view name) const override {
    const ir::Attribute* const found = find(use_.operands_, name);
    if (found == nullptr) return {};
    const auto& place = found->as<ir::DenseArray>().values;
    return operands_[place[0]] + place[1];
  }
  [[nodiscard]] Output output(std::string_view name) const override {
    const ir::Attribute* const found = find(use_.results_, name);
    return found == nullptr ? Output() : results_[found->as<std::int64_t>()];
  }

 protected:
  void run_chunks(std::int64_t chunks, const ChunkFunction& function) const override {
    std::atomic<std::int64_t> claimed = 0;
    const auto work = [&, mode = float_mode()] {
      const InFloatMode kernels_mode(mode);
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
  static const ir::Attribute* find(const Entries& entries, std::string_view name) {
    const auto found = std::ranges::find(entries, name, &Entries::value_type::first);
    return found == entries.end() ? nullptr : found->second;
  }

  [[nodiscard]] const ir::Attribute& get(std::string_view name) const {
    if (const ir::Attribute* const found = find(use_.others_, name)) return *found;
    throw std::logic_error("the kernel's plan has not set " + std::string(name));
  }

  const Direct& use_;
  std::span<const Output> operands_;
  std::span<const Output> results_;
  Workers workers_;
  unsigned callers_mode_ = float_mode();
};

Direct::Direct(const ir::Attributes& config)
    : account_(account_of(ir::get(config, kKernelAttribute).as<std::string>())) {
  const std::string operand = operand_key("");
  const std::string result = result_key("");
  for (const auto& [key, value] : config) {
    const std::string_view name = key;
    if (name.starts_with(operand)) operands_.emplace_back(name.substr(operand.size()), &value);
    if (name.starts_with(result)) results_.emplace_back(name.substr(result.size()), &value);
    // A result that is named "result" has its strides under such a key too.
    if (!name.starts_with(operand)) others_.emplace_back(name, &value);
  }
}

void Direct::operator()(std::span<const Output> operands, std::span<const Output> results,
                        Workers workers) {
  const Definitions& active = active_definitions();
  if (std::exchange(definitions_, &active) != &active) definition_ = &active.at(account_.first);
  const Stopwatch stopwatch(account_);
  definition_->run(Call(*this, operands, results, workers));
}

}  // namespace wholeop::kernels
