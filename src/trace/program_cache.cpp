#include "trace/program_cache.h"

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "ir/byte_key.h"
#include "passes/keep_roundings.h"
#include "passes/user_composites.h"
#include "trace/findings.h"
#include "trace/metrics.h"

namespace wholeop::trace {
namespace {

/// Past this many, the program that was used least recently goes.
constexpr size_t kCapacity = 256;

struct Cached {
  std::shared_ptr<const Program> program;
  /// The scalars that the program has as constants, by value index.
  std::map<size_t, ir::Number> constants;
  /// The key holds the addresses of these, which must not be reused.
  std::vector<ops::CallRef> calls;
  /// The full names of the composites that were offered to kernels.
  std::set<std::string> offered;
  std::uint64_t last_use = 0;
};

std::unordered_map<std::string, Cached>& programs() {
  static auto& cache = *new std::unordered_map<std::string, Cached>;
  return cache;
}

std::map<std::string, std::uint64_t>& changes() {
  static auto& counts = *new std::map<std::string, std::uint64_t>;
  return counts;
}

/// Everything about a graph but the values of its scalars. Calls carry the types.
std::string structure(const passes::Graph& graph) {
  ir::ByteKey key;
  key.add(graph.nodes.size(), findings_reader() != nullptr);
  for (const passes::Graph::Node& node : graph.nodes) {
    key.add(node.call.get(), node.checked_at != nullptr);
    for_each_call(graph, node, [&](const ops::Entry&, passes::Treatment each) { key.add(each); });
    for (const size_t value : node.results) key.add(static_cast<std::uint32_t>(value));
    for (const size_t value : node.operands) {
      key.add(static_cast<std::uint32_t>(value), graph.values[value].number.has_value());
    }
  }
  key.add_range(graph.outputs);
  for (const auto& [input, output] : graph.donations) key.add(input, output);
  return std::move(key.bytes);
}

/// By bits, so that 0.0 differs from -0.0 and NaN equals itself.
bool identical(const ir::Number& a, const ir::Number& b) {
  const auto* x = std::get_if<double>(&a);
  const auto* y = std::get_if<double>(&b);
  if (x == nullptr || y == nullptr) return a == b;
  return std::bit_cast<std::uint64_t>(*x) == std::bit_cast<std::uint64_t>(*y);
}

bool still_holds(const passes::Graph& graph, const std::pair<const size_t, ir::Number>& constant) {
  const auto& number = graph.values[constant.first].number;
  return number && identical(*number, constant.second);
}

Cached compile(const passes::Graph& graph) {
  const std::string emitted = print(lower(graph).module);
  Cached cached{.program = std::make_shared<const Program>(
                    trace::compile(finish(graph, current_target()), emitted))};
  for (const passes::Graph::Node& node : graph.nodes) {
    cached.calls.push_back(node.call);
    for_each_call(graph, node, [&](const ops::Entry& entry, passes::Treatment treatment) {
      if (treatment == passes::Treatment::Kernel) cached.offered.insert(entry.composite_name());
    });
    for (const size_t index : node.operands) {
      const passes::Graph::Value& value = graph.values[index];
      if (value.number && !value.varies) cached.constants[index] = *value.number;
    }
  }
  return cached;
}

}  // namespace

passes::Target current_target() {
  return {engine().platform(), engine().kernels(), findings_reader() != nullptr};
}

Program compile(passes::Finished finished, const std::string& emitted) {
  passes::Lowered& lowered = finished.lowered;
  passes::keep_roundings(lowered.module);
  Program program{.executable = engine().compile(print(lowered.module), emitted),
                  .arguments = std::move(lowered.arguments),
                  .checks = std::move(lowered.checks),
                  .comparisons = std::move(finished.comparisons),
                  .is_repeatable = finished.is_repeatable};
  for (const passes::Use& use : finished.uses) program.outcomes.add(use);
  if (run_reader()) program.uses = std::move(finished.uses);
  ++metrics().compiles;
  return program;
}

std::shared_ptr<const Program> program_for(passes::Graph& graph) {
  static std::uint64_t clock = 0;
  auto& cache = programs();

  std::string key = structure(graph);
  if (const auto found = cache.find(key); found != cache.end()) {
    Cached& cached = found->second;
    cached.last_use = ++clock;
    const auto holds = [&](const auto& constant) { return still_holds(graph, constant); };
    if (std::ranges::all_of(cached.constants, holds)) return cached.program;
    for (passes::Graph::Value& value : graph.values) value.varies = value.number.has_value();
    for (const auto& constant : cached.constants) {
      if (holds(constant)) graph.values[constant.first].varies = false;
    }
  }
  // Compiling calls users' predicates, which may change the cache.
  Cached compiled = compile(graph);
  compiled.last_use = ++clock;
  if (cache.size() >= kCapacity && !cache.contains(key)) {
    cache.erase(std::ranges::min_element(cache, {},
                                         [](const auto& entry) { return entry.second.last_use; }));
  }
  return cache.insert_or_assign(std::move(key), std::move(compiled)).first->second.program;
}

std::uint64_t kernel_changes(const std::string& composite) { return changes()[composite]; }

void forget_programs_with(const std::string& composite) {
  ++changes()[composite];
  std::erase_if(programs(),
                [&](const auto& entry) { return entry.second.offered.contains(composite); });
}

}  // namespace wholeop::trace
