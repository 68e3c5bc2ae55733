#include "runtime/program.h"

#include <chrono>
#include <utility>

#include "ir/byte_key.h"
#include "runtime/findings.h"
#include "runtime/host.h"
#include "runtime/metrics.h"
#include "runtime/trials.h"

namespace wholeop::runtime {
namespace {

using Clock = std::chrono::steady_clock;

/// What it costs to take a small program's tensors from a device and back, and to wait for them.
constexpr double kSecondsToVisitHost = 300e-6;

std::uint64_t next_number() {
  static std::uint64_t count = 0;
  return ++count;
}

compiler::Destination reported_destination() {
  compiler::Destination destination = current_destination();
  if (reported_platform().empty()) return destination;
  destination.platform = reported_platform();
  destination.doubt = nullptr;
  return destination;
}

void count_time_since(Clock::time_point start) {
  metrics().compile_seconds += std::chrono::duration<double>(Clock::now() - start).count();
}

}  // namespace

compiler::Destination current_destination() {
  return {engine().platform(), engine().kernels(), findings_reader() != nullptr,
          [](const ir::Module& module) { return engine().propagate(module); }, &doubt};
}

std::string current_settings() {
  ir::ByteKey key;
  key.add(findings_reader() != nullptr,
          !engine().target().deterministic_options.empty() && host().wants_determinism());
  return key.str();
}

Program build(const std::function<compiler::Finished(const compiler::Destination&)>& finish,
              const std::function<std::string()>& emitted) {
  const auto start = Clock::now();
  Span span = host().profiled("lower");
  compiler::Finished finished = finish(current_destination());
  compiler::Lowered& lowered = finished.lowered;
  if (emitted) engine().announce(emitted);
  Program program{.arguments = std::move(lowered.arguments),
                  .packed = std::move(lowered.packed),
                  .checks = std::move(lowered.checks),
                  .shardings = lowered.module.distribution.results,
                  .number = next_number(),
                  .comparisons = std::move(finished.comparisons)};
  span.reset();
  span = host().profiled("compile");
  if (const auto passes = engine().target().before_compile) passes(lowered.module);
  Engine::Compiled compiled = engine().compile(lowered.module);
  program.executable = std::move(compiled.executable);
  ++(compiled.was_stored ? metrics().cache_hits : metrics().compiles);
  compiler::Outcomes outcomes;
  for (const compiler::Use& use : finished.uses) outcomes.add(use);
  program.outcomes = std::make_shared<compiler::Outcomes>(std::move(outcomes));
  if (run_reader()) {
    program.uses = reported_platform().empty() ? std::move(finished.uses)
                                               : finish(reported_destination()).uses;
  }
  count_time_since(start);
  return program;
}

std::optional<Program> prepare(const compiler::Graph& graph) {
  const auto start = Clock::now();
  const Span span = host().profiled("prepare");
  const auto interpreted = targets::host_target().interpret(graph, current_destination());
  if (!interpreted) return std::nullopt;
  Program program{
      .uncompiled = std::move(interpreted->program),
      .arguments = std::move(interpreted->arguments),
      .packed = std::move(interpreted->numbers),
      .checks = std::move(interpreted->checks),
      .outcomes = std::make_shared<compiler::Outcomes>(std::move(interpreted->outcomes)),
      .number = next_number(),
      .forecast = interpreted->forecast};
  if (!engine().target().is_host()) program.forecast.seconds_saved = kSecondsToVisitHost;
  if (run_reader()) program.uses = finish(graph, reported_destination()).uses;
  count_time_since(start);
  return program;
}

}  // namespace wholeop::runtime
