#include "runtime/program_cache.h"

#include <algorithm>
#include <bit>
#include <map>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/lower/user_composites.h"
#include "runtime/families.h"
#include "runtime/host.h"

namespace wholeop::runtime {
namespace {

/// Past this many, the program that was used least recently goes.
constexpr size_t kMostCompiled = 256;
/// These count apart, so that a flood of them cannot push out what was costly.
constexpr size_t kMostInterpreted = 64;
/// Off the host, a light program is interpreted once its family has had this many variants.
constexpr std::int64_t kCompiledVariants = 2;
constexpr std::int64_t kLargestLightTensor = 1U << 22U;

/// A scalar's index among the graph's values, and what it has always been.
using Constant = std::pair<size_t, ir::Number>;

struct Cached {
  [[nodiscard]] bool is_interpreted() const { return program->uncompiled != nullptr; }

  /// Whether its next run should be a compiled one.
  [[nodiscard]] bool has_earned_compile() const {
    const auto [saved, to_compile] = program->forecast;
    return is_interpreted() && can_compile && interpreting() != Interpreting::Always &&
           static_cast<double>(runs) * saved >= to_compile;
  }

  std::shared_ptr<const Program> program;
  std::vector<Constant> constants;
  /// The keys hold the addresses of these, which must not be reused.
  std::vector<std::shared_ptr<const void>> referents;
  std::vector<std::shared_ptr<const void>> trace_referents;
  /// Its key among the traces, if it has one.
  std::string trace;
  /// What its scalars must be for that trace to give this program.
  std::vector<Constant> pinned;
  /// The entries that were offered to kernels.
  std::unordered_set<const ops::Entry*> offered;
  std::int64_t runs = 0;
  std::uint64_t last_use = 0;
  bool can_compile = true;
};

struct State {
  using Programs = std::unordered_map<std::string, Cached>;

  Programs::iterator erase(Programs::iterator entry) {
    traces.erase(entry->second.trace);
    return programs.erase(entry);
  }

  const std::shared_ptr<const Program>& use(Cached& cached) {
    ++cached.runs;
    cached.last_use = ++clock;
    return cached.program;
  }

  Programs programs;
  std::unordered_map<std::string_view, Cached*> traces;
  std::map<std::string, std::uint64_t> changes;
  std::uint64_t clock = 0;
};

State& state() {
  static auto& instance = *new State;
  return instance;
}

/// Everything about a graph but the values of its scalars. Calls carry the types.
std::string structure(const compiler::Graph& graph) {
  std::vector<std::uint64_t> words{graph.nodes.size(), static_cast<std::uint64_t>(interpreting())};
  words.reserve(8 * graph.nodes.size());
  const auto add = [&](auto... each) { (words.push_back(static_cast<std::uint64_t>(each)), ...); };
  for (const compiler::Graph::Node& node : graph.nodes) {
    add(std::bit_cast<std::uintptr_t>(node.call.get()), 8 * static_cast<int>(node.stage) +
                                                            2 * static_cast<int>(node.treatment) +
                                                            int{node.checked_at != nullptr});
    if (node.call->body)
      for_each_call(graph, node, [&](const ops::Entry&, compiler::Treatment each) { add(each); });
    for (const size_t value : node.results) add(value);
    for (const size_t value : node.operands)
      add(2 * value + size_t{graph.values[value].number.has_value()});
  }
  add(graph.outputs.size(), graph.mesh != nullptr, graph.stays_on_host, graph.donations.size());
  for (const size_t output : graph.outputs) add(output);
  if (graph.mesh != nullptr) {
    for (const compiler::Graph::Value& value : graph.values)
      add(std::bit_cast<std::uintptr_t>(value.sharding));
  }
  for (const auto& [input, output] : graph.donations) add(input, output);
  return current_settings().append(reinterpret_cast<const char*>(words.data()),
                                   words.size() * sizeof(words[0]));
}

/// By bits, so that 0.0 differs from -0.0 and NaN equals itself.
bool identical(const ir::Number& a, const ir::Number& b) {
  const auto* x = std::get_if<double>(&a);
  const auto* y = std::get_if<double>(&b);
  if (x == nullptr || y == nullptr) return a == b;
  return std::bit_cast<std::uint64_t>(*x) == std::bit_cast<std::uint64_t>(*y);
}

/// The first constant of a compiled program that has another value now. An interpreted program has
/// no constants, so it only learns which scalars vary.
std::optional<ScalarChange> follow_scalars(Cached& cached, const auto& number) {
  const auto has_changed = [&](const Constant& each) {
    return !identical(number(each.first), each.second);
  };
  if (cached.is_interpreted()) std::erase_if(cached.constants, has_changed);
  const auto changed = cached.is_interpreted()
                           ? cached.constants.end()
                           : std::ranges::find_if(cached.constants, has_changed);
  if (changed == cached.constants.end()) return std::nullopt;
  return ScalarChange{changed->first, changed->second};
}

void mark_varying(compiler::Graph& graph, const std::vector<Constant>& constants) {
  for (compiler::Graph::Value& value : graph.values) value.varies = value.number.has_value();
  for (const auto& [index, before] : constants) {
    compiler::Graph::Value& value = graph.values[index];
    value.varies = !value.number || !identical(*value.number, before);
  }
}

Program compile(const compiler::Graph& graph, const std::function<std::string()>& emitted) {
  return build([&](const auto& destination) { return finish(graph, destination); }, emitted);
}

bool may_interpret(const compiler::Graph& graph, const Family& family) {
  return may_interpret_all() || graph.stays_on_host ||
         (interpreting() != Interpreting::Never && family.variants() >= kCompiledVariants &&
          std::ranges::all_of(graph.nodes, is_light));
}

Program first_program(const compiler::Graph& graph, const std::optional<ScalarChange>& change) {
  const std::shared_ptr<Family> family = Family::of(graph);
  const auto emitted = [&] { return print(lower(graph).module); };
  std::optional<Program> prepared;
  if (!change && may_interpret(graph, *family)) prepared = prepare(graph);
  family->add(graph, change, prepared ? Family::Fate::Interpreted : Family::Fate::Compiled);
  if (!prepared) return compile(graph, emitted);
  engine().announce(emitted);
  return std::move(*prepared);
}

Cached entry_for(const compiler::Graph& graph, std::shared_ptr<const Program> program) {
  Cached cached{.program = std::move(program), .can_compile = !graph.stays_on_host};
  std::unordered_set<const ops::Call*> seen;
  const std::function offer = [&](const ops::Entry& entry, compiler::Treatment treatment) {
    if (treatment == compiler::Treatment::Kernel) cached.offered.insert(&entry);
  };
  for (const compiler::Graph::Node& node : graph.nodes) {
    if (seen.insert(node.call.get()).second) cached.referents.push_back(node.call);
    if (node.treatment == compiler::Treatment::Kernel || node.call->body)
      for_each_call(graph, node, offer);
    for (const size_t index : node.operands) {
      const compiler::Graph::Value& value = graph.values[index];
      if (value.number && !value.varies) cached.constants.emplace_back(index, *value.number);
    }
  }
  return cached;
}

/// A program that runs well enough must not fail because XLA cannot compile it.
Cached earned_entry(const compiler::Graph& graph, std::shared_ptr<const Program> interpreted) {
  try {
    return entry_for(graph, std::make_shared<const Program>(compile(graph, {})));
  } catch (const std::exception& error) {
    if (host().is_interruption(std::current_exception())) throw;
    host().log(std::string("a program stays interpreted, since compiling it failed: ") +
               error.what());
  }
  Cached cached = entry_for(graph, std::move(interpreted));
  cached.can_compile = false;
  return cached;
}

void make_room(bool is_interpreted) {
  auto& programs = state().programs;
  auto oldest = programs.end();
  size_t count = 0;
  for (auto entry = programs.begin(); entry != programs.end(); ++entry) {
    if (entry->second.is_interpreted() != is_interpreted) continue;
    if (count++ == 0 || entry->second.last_use < oldest->second.last_use) oldest = entry;
  }
  if (count >= (is_interpreted ? kMostInterpreted : kMostCompiled)) state().erase(oldest);
}

void remember(const Trace& trace, const compiler::Graph& graph, Cached& cached) {
  auto& traces = state().traces;
  if (const auto other = traces.find(trace.key); other != traces.end()) {
    Cached& former = *other->second;
    traces.erase(other);
    former.trace.clear();
  }
  traces.erase(cached.trace);
  cached.trace = trace.key;
  cached.pinned.clear();
  for (const size_t index : graph.pinned_scalars)
    cached.pinned.emplace_back(index, trace.number(index));
  cached.trace_referents = trace.referents();
  traces.emplace(cached.trace, &cached);
}

}  // namespace

Interpreting& interpreting() {
  static Interpreting mode = Interpreting::UntilEarned;
  return mode;
}

bool may_interpret_all() {
  return interpreting() != Interpreting::Never && engine().target().is_host();
}

std::shared_ptr<const Program> recall(const Trace& trace) {
  const auto found = state().traces.find(trace.key);
  if (found == state().traces.end()) return nullptr;
  Cached& cached = *found->second;
  const auto holds = [&](const Constant& each) {
    return identical(trace.number(each.first), each.second);
  };
  if (!std::ranges::all_of(cached.pinned, holds) || follow_scalars(cached, trace.number) ||
      cached.has_earned_compile())
    return nullptr;
  return state().use(cached);
}

std::shared_ptr<const Program> program_for(compiler::Graph& graph, const Trace& trace) {
  auto& programs = state().programs;
  std::string key = structure(graph);
  std::optional<ScalarChange> change;
  std::shared_ptr<const Program> interpreted;
  if (const auto found = programs.find(key); found != programs.end()) {
    Cached& cached = found->second;
    change = follow_scalars(
        cached, [&](size_t index) { return graph.values[index].number.value_or(false); });
    if (!change && !cached.has_earned_compile()) {
      if (!trace.key.empty() && !graph.is_fused_by_scalars) remember(trace, graph, cached);
      return state().use(cached);
    }
    if (!change) interpreted = cached.program;
    mark_varying(graph, cached.constants);
  }
  // Warning and compiling call users' code, which may change the cache.
  Cached made =
      interpreted ? earned_entry(graph, std::move(interpreted))
                  : entry_for(graph, std::make_shared<const Program>(first_program(graph, change)));
  if (const auto old = programs.find(key); old != programs.end()) state().erase(old);
  make_room(made.is_interpreted());
  return state().use(programs.emplace(std::move(key), std::move(made)).first->second);
}

bool has_program(const compiler::Graph& graph) {
  return state().programs.contains(structure(graph));
}

bool is_light(const compiler::Graph::Node& node) {
  const ops::Call& call = *node.call;
  const auto is_small = [](const auto& each) {
    return each.type.elements() <= kLargestLightTensor;
  };
  return !call.entry->traits.multiplies && !call.entry->traits.convolves &&
         !call.entry->is_users() && std::ranges::all_of(call.operands, is_small) &&
         std::ranges::all_of(call.results, is_small);
}

std::uint64_t kernel_changes(const std::string& composite) { return state().changes[composite]; }

void forget_programs_with(const std::string& composite) {
  State& own = state();
  ++own.changes[composite];
  // Kernels also decide what is fused.
  own.traces.clear();
  for (auto& [key, cached] : own.programs) cached.trace.clear();
  std::erase_if(own.programs, [&](const auto& entry) {
    return std::ranges::count(entry.second.offered, composite, &ops::Entry::composite_name) > 0;
  });
}

}  // namespace wholeop::runtime
