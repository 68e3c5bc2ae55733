#include "runtime/program_cache.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>

#include "compiler/lower/user_composites.h"
#include "ir/byte_key.h"
#include "runtime/families.h"
#include "runtime/findings.h"
#include "runtime/host.h"
#include "runtime/metrics.h"
#include "runtime/trials.h"

namespace wholeop::runtime {
namespace {

/// Past this many, the program that was used least recently goes.
constexpr size_t kMostCompiled = 256;
/// These count apart, so that a flood of them cannot push out what was costly.
constexpr size_t kMostInterpreted = 64;

struct Cached {
  std::shared_ptr<const Program> program;
  /// The scalars that the program has as constants, by value index.
  std::map<size_t, ir::Number> constants;
  /// The key holds the addresses of these, which must not be reused.
  std::vector<ops::CallRef> calls;
  /// The full names of the composites that were offered to kernels.
  std::set<std::string> offered;
  std::shared_ptr<Family> family;
  std::int64_t runs = 0;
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
std::string structure(const compiler::Graph& graph) {
  ir::ByteKey key;
  key.add_range(current_settings());
  key.add(graph.nodes.size(), interpreting());
  for (const compiler::Graph::Node& node : graph.nodes) {
    key.add(node.call.get(), node.checked_at != nullptr, node.stage);
    for_each_call(graph, node, [&](const ops::Entry&, compiler::Treatment each) { key.add(each); });
    for (const size_t value : node.results) key.add(static_cast<std::uint32_t>(value));
    for (const size_t value : node.operands) {
      key.add(static_cast<std::uint32_t>(value), graph.values[value].number.has_value());
    }
  }
  key.add_range(graph.outputs);
  key.add(graph.mesh != nullptr, graph.donations.size());
  if (graph.mesh != nullptr) {
    for (const compiler::Graph::Value& value : graph.values) key.add(value.sharding);
  }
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

bool still_holds(const compiler::Graph& graph,
                 const std::pair<const size_t, ir::Number>& constant) {
  const auto& number = graph.values[constant.first].number;
  return number && identical(*number, constant.second);
}

Cached entry_for(const compiler::Graph& graph, bool is_new, bool may_interpret) {
  std::function<std::string()> emitted;
  if (is_new) emitted = [&] { return print(lower(graph).module); };
  Cached cached{.program = std::make_shared<const Program>(
                    build([&](const auto& destination) { return finish(graph, destination); },
                          emitted, may_interpret))};
  for (const compiler::Graph::Node& node : graph.nodes) {
    cached.calls.push_back(node.call);
    for_each_call(graph, node, [&](const ops::Entry& entry, compiler::Treatment treatment) {
      if (treatment == compiler::Treatment::Kernel) cached.offered.insert(entry.composite_name());
    });
    for (const size_t index : node.operands) {
      const compiler::Graph::Value& value = graph.values[index];
      if (value.number && !value.varies) cached.constants[index] = *value.number;
    }
  }
  return cached;
}

void make_room(bool is_interpreted) {
  auto& cache = programs();
  auto oldest = cache.end();
  size_t count = 0;
  for (auto entry = cache.begin(); entry != cache.end(); ++entry) {
    if (entry->second.program->is_interpreted != is_interpreted) continue;
    if (count++ == 0 || entry->second.last_use < oldest->second.last_use) oldest = entry;
  }
  if (count >= (is_interpreted ? kMostInterpreted : kMostCompiled)) cache.erase(oldest);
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
  return std::move(key.bytes);
}

Program build(const std::function<compiler::Finished(const compiler::Destination&)>& finish,
              const std::function<std::string()>& emitted, bool may_interpret) {
  const auto start = std::chrono::steady_clock::now();
  Span span = host().profiled("lower");
  compiler::Finished finished = finish(current_destination());
  compiler::Lowered& lowered = finished.lowered;
  if (emitted) engine().announce(emitted);
  static std::uint64_t count = 0;
  const targets::Target& target = engine().target();
  Program program{.arguments = std::move(lowered.arguments),
                  .packed = std::move(lowered.packed),
                  .checks = std::move(lowered.checks),
                  .shardings = lowered.module.distribution.results,
                  .number = ++count,
                  .comparisons = std::move(finished.comparisons)};
  if (may_interpret && target.without_compile != nullptr) {
    if (auto uncompiled = target.without_compile(lowered.module))
      program.executable = engine().adopt(std::move(uncompiled));
  }
  span.reset();
  program.is_interpreted = program.executable != nullptr;
  if (!program.is_interpreted) {
    span = host().profiled("compile");
    if (target.before_compile != nullptr) target.before_compile(lowered.module);
    Engine::Compiled compiled = engine().compile(lowered.module);
    program.executable = std::move(compiled.executable);
    ++(compiled.was_stored ? metrics().cache_hits : metrics().compiles);
  }
  for (const compiler::Use& use : finished.uses) program.outcomes.add(use);
  if (run_reader()) program.uses = std::move(finished.uses);
  if (run_reader() && !reported_platform().empty()) {
    compiler::Destination other = current_destination();
    other.platform = reported_platform();
    other.doubt = nullptr;
    program.uses = finish(other).uses;
  }
  metrics().compile_seconds +=
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return program;
}

std::shared_ptr<const Program> program_for(compiler::Graph& graph) {
  static std::uint64_t clock = 0;
  auto& cache = programs();

  std::string key = structure(graph);
  bool is_new = true;
  std::optional<ScalarChange> change;
  if (const auto found = cache.find(key); found != cache.end()) {
    Cached& cached = found->second;
    cached.last_use = ++clock;
    const auto holds = [&](const auto& constant) { return still_holds(graph, constant); };
    const auto changed = std::ranges::find_if_not(cached.constants, holds);
    is_new = changed != cached.constants.end();
    if (is_new) {
      change = {changed->first, changed->second};
    } else {
      const bool has_settled = cached.family->note_run(cached.program->number, ++cached.runs);
      if (!cached.program->is_interpreted || !has_settled) return cached.program;
    }
    for (compiler::Graph::Value& value : graph.values) value.varies = value.number.has_value();
    for (const auto& constant : cached.constants) {
      if (holds(constant)) graph.values[constant.first].varies = false;
    }
  }
  // Warning and compiling call users' code, which may change the cache.
  const std::shared_ptr<Family> family = Family::of(graph);
  if (is_new) family->add(graph, change);
  Cached made = entry_for(graph, is_new, is_new && family->prefers_interpreting());
  made.family = family;
  made.last_use = ++clock;
  family->note_run(made.program->number, ++made.runs);
  cache.erase(key);
  make_room(made.program->is_interpreted);
  return cache.emplace(std::move(key), std::move(made)).first->second.program;
}

std::uint64_t kernel_changes(const std::string& composite) { return changes()[composite]; }

void forget_programs_with(const std::string& composite) {
  ++changes()[composite];
  std::erase_if(programs(),
                [&](const auto& entry) { return entry.second.offered.contains(composite); });
}

}  // namespace wholeop::runtime
