// How long each kernel has run.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace wholeop::kernels {

/// Tells a profiler that a kernel runs on this thread, for as long as the result lives.
using Profiler = std::shared_ptr<void> (*)(std::string_view kernel);
void set_profiler(Profiler profiler);

/// A kernel's name, and its nanoseconds.
using Account = std::pair<const std::string_view, std::atomic<std::int64_t>>;
Account& account_of(std::string_view kernel);

/// Adds its own lifetime to the time of a kernel.
class Stopwatch {
 public:
  explicit Stopwatch(Account& account);
  ~Stopwatch();
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  Account& account_;
  std::shared_ptr<void> span_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// By bare name, for the kernels that have run since the last reset.
std::map<std::string, double> kernel_seconds();
void reset_kernel_seconds();

}  // namespace wholeop::kernels
