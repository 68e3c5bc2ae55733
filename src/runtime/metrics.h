// What has run since the last reset. The Lock guards the last two counts, and the EngineLock the
// rest.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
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
  compiler::Outcomes outcomes;
  std::map<std::string, std::int64_t> fallbacks;
  std::map<std::string, std::int64_t> sync_points;

  void count_execution(const compiler::Outcomes& program, std::chrono::duration<double> time) {
    ++executions;
    execution_seconds += time.count();
    for (const auto& [name, count] : program.composites) outcomes.composites[name] += count;
    for (const auto& [name, count] : program.kernels) outcomes.kernels[name] += count;
    for (const auto& [name, reason] : program.declined) outcomes.declined[name] = reason;
  }
};

inline Metrics& metrics() {
  static auto& counts = *new Metrics;
  return counts;
}

}  // namespace wholeop::runtime
