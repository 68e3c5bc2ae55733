#include "trace/program_cache.h"

#include <algorithm>
#include <bit>
#include <map>
#include <string>
#include <unordered_map>
#include <utility>

#include "ir/byte_key.h"
#include "passes/keep_roundings.h"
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
  std::uint64_t last_use = 0;
};

/// Everything about a graph but the values of its scalars. Calls carry the types.
std::string structure(const passes::Graph& graph) {
  ir::ByteKey key;
  key.add(graph.nodes.size());
  for (const passes::Graph::Node& node : graph.nodes) {
    key.add(node.call.get(), node.treatment, node.checked_at != nullptr);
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
  passes::Lowered lowered = lower_for_kernels(graph);
  Program program{.arguments = std::move(lowered.arguments), .checks = std::move(lowered.checks)};
  program.outcomes = select_kernels(lowered.module, graph, engine().kernels(), engine().platform());
  passes::keep_roundings(lowered.module);
  program.executable = engine().compile(print(lowered.module), emitted);
  ++metrics().compiles;

  Cached cached{.program = std::make_shared<const Program>(std::move(program))};
  for (const passes::Graph::Node& node : graph.nodes) {
    cached.calls.push_back(node.call);
    for (const size_t index : node.operands) {
      const passes::Graph::Value& value = graph.values[index];
      if (value.number && !value.varies) cached.constants[index] = *value.number;
    }
  }
  return cached;
}

}  // namespace

std::shared_ptr<const Program> program_for(passes::Graph& graph) {
  static auto& cache = *new std::unordered_map<std::string, Cached>;
  static std::uint64_t clock = 0;

  std::string key = structure(graph);
  auto found = cache.find(key);
  if (found == cache.end()) {
    Cached compiled = compile(graph);
    if (cache.size() >= kCapacity) {
      cache.erase(std::ranges::min_element(
          cache, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
    found = cache.emplace(std::move(key), std::move(compiled)).first;
  } else if (const auto& constants = found->second.constants; !std::ranges::all_of(
                 constants, [&](const auto& constant) { return still_holds(graph, constant); })) {
    for (passes::Graph::Value& value : graph.values) value.varies = value.number.has_value();
    for (const auto& constant : constants) {
      if (still_holds(graph, constant)) graph.values[constant.first].varies = false;
    }
    found->second = compile(graph);
  }
  found->second.last_use = ++clock;
  return found->second.program;
}

}  // namespace wholeop::trace
