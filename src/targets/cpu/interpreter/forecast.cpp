#include "targets/cpu/interpreter/forecast.h"

#include "ops/catalogue.h"

namespace wholeop::interpreter {
namespace {

// Round figures, from two cores of an AMD Zen 4. Only their ratios matter, so that a faster machine
// makes the same choices with the same right.
constexpr double kSecondsPerByte = 1 / 20e9;
constexpr double kAtenCall = 1.5e-6;
constexpr double kOwnLoop = 0.1e-6;
/// What these cost more through XLA.
constexpr double kLaunch = 60e-6;
constexpr double kBuffer = 2e-6;
constexpr double kKernelCall = 1e-6;
/// XLA's gathers, scatters, sorts and the like take about this many passes more than ATen's.
constexpr double kPassesLost = 4;

constexpr double kCompileStart = 40e-3;
constexpr double kCompileCall = 0.2e-3;
/// Some of XLA's passes are quadratic.
constexpr double kCallsThatDoubleIt = 10'000;
/// Each loop that XLA fuses goes through LLVM.
constexpr double kCompileLoop = 2e-3;

/// Apart from what fusing it with its neighbours saves.
double seconds_saved(const Prepared& prepared) {
  const double pass = prepared.bytes * kSecondsPerByte;
  switch (prepared.step.kind) {
    case Step::Kind::View:
      return 0;
    case Step::Kind::Small:
      return kOwnLoop;
    case Step::Kind::Pointwise:
      return kAtenCall;
    case Step::Kind::Aten:
      return kAtenCall - (prepared.call->entry->is_composite() ? kPassesLost * pass : 0);
    case Step::Kind::Kernel:
      return -kKernelCall;
    case Step::Kind::Decomposition:
      // About half of the ops are constants and views.
      return static_cast<double>(prepared.step.ops) / 2 * (kAtenCall + pass);
  }
  return 0;
}

}  // namespace

compiler::Forecast forecast(const compiler::Graph& graph, const Program& program) {
  const auto buffers = static_cast<double>(program.arguments.size() + program.outputs.size());
  compiler::Forecast total{-kLaunch - kBuffer * buffers, kCompileStart};
  // The values that only elementwise ops give and read. XLA never stores those.
  std::vector<bool> is_fused(graph.values.size());
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Prepared& prepared = *program.instructions[i].prepared;
    const Step::Kind kind = prepared.step.kind;
    total.seconds_saved += seconds_saved(prepared);
    total.seconds_to_compile += kCompileCall * static_cast<double>(1 + prepared.step.ops);
    if (kind != Step::Kind::View && kind != Step::Kind::Kernel)
      total.seconds_to_compile += kCompileLoop;
    for (const size_t result : graph.nodes[i].results)
      is_fused[result] = kind == Step::Kind::Pointwise;
    if (kind == Step::Kind::Pointwise) continue;
    for (const size_t operand : graph.nodes[i].operands) is_fused[operand] = false;
  }
  total.seconds_to_compile *= 1 + static_cast<double>(graph.nodes.size()) / kCallsThatDoubleIt;
  for (const size_t output : graph.outputs) is_fused[output] = false;
  for (size_t i = 0; i < is_fused.size(); ++i) {
    if (is_fused[i])
      total.seconds_saved +=
          2 * static_cast<double>(bytes_of(*graph.values[i].type)) * kSecondsPerByte;
  }
  return total;
}

}  // namespace wholeop::interpreter
