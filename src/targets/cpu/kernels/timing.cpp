#include "targets/cpu/kernels/timing.h"

#include "targets/cpu/kernels/definition.h"

namespace wholeop::kernels {
namespace {

using Nanoseconds = std::map<std::string_view, std::atomic<std::int64_t>>;

/// Has every kernel from the start, so that threads never change its structure.
Nanoseconds& totals() {
  static Nanoseconds& all = *[] {
    auto* made = new Nanoseconds;
    for (const auto& [name, definition] : local_definitions()) (*made)[name] = 0;
    return made;
  }();
  return all;
}

Profiler installed = nullptr;

}  // namespace

void set_profiler(Profiler profiler) { installed = profiler; }

Account& account_of(std::string_view kernel) { return *totals().find(kernel); }

Stopwatch::Stopwatch(Account& account)
    : account_(account), span_(installed != nullptr ? installed(account.first) : nullptr) {}

Stopwatch::~Stopwatch() {
  const std::chrono::nanoseconds elapsed = std::chrono::steady_clock::now() - start_;
  account_.second += elapsed.count();
}

std::map<std::string, double> kernel_seconds() {
  std::map<std::string, double> seconds;
  for (const auto& [name, total] : totals()) {
    if (total > 0) seconds.emplace(name, 1e-9 * static_cast<double>(total));
  }
  return seconds;
}

void reset_kernel_seconds() {
  for (auto& [name, total] : totals()) total = 0;
}

}  // namespace wholeop::kernels
