// How long each kernel has run.
#pragma once

#include <chrono>
#include <map>
#include <string>
#include <string_view>

namespace wholeop::kernels {

/// Adds its own lifetime to the time of a kernel.
class Stopwatch {
 public:
  explicit Stopwatch(std::string_view kernel) : kernel_(kernel) {}
  ~Stopwatch();
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  std::string_view kernel_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// By bare name, for the kernels that have run since the last reset.
std::map<std::string, double> kernel_seconds();
void reset_kernel_seconds();

}  // namespace wholeop::kernels
