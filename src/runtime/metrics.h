// What has run since the last reset. The Lock guards `fallbacks` and `sync_points`, and the
// EngineLock the rest.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "compiler/outcomes.h"

namespace wholeop::runtime {

struct Metrics {
  std::int64_t compiles = 0;
  std::int64_t cache_hits = 0;
  std::int64_t executions = 0;
  std::int64_t interpreted = 0;
  double compile_seconds = 0;
  double execution_seconds = 0;
  std::map<std::string, std::int64_t> fallbacks;
  std::map<std::string, std::int64_t> sync_points;

  void count_execution(const std::shared_ptr<const compiler::Outcomes>& program,
                       std::chrono::duration<double> time) {
    ++executions;
    execution_seconds += time.count();
    if (program != last_) {
      outcomes();
      last_ = program;
    }
    ++repeats_;
  }

  const compiler::Outcomes& outcomes() {
    if (repeats_ == 0) return outcomes_;
    for (const auto& [name, count] : last_->composites)
      outcomes_.composites[name] += repeats_ * count;
    for (const auto& [name, count] : last_->kernels) outcomes_.kernels[name] += repeats_ * count;
    for (const auto& [name, reason] : last_->declined) outcomes_.declined[name] = reason;
    repeats_ = 0;
    return outcomes_;
  }

 private:
  compiler::Outcomes outcomes_;
  /// Those of the program that ran last, which are still to be added this often.
  std::shared_ptr<const compiler::Outcomes> last_;
  std::int64_t repeats_ = 0;
};

inline Metrics& metrics() {
  static auto& counts = *new Metrics;
  return counts;
}

}  // namespace wholeop::runtime
