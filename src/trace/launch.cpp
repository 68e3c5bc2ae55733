#include "trace/launch.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <utility>

#include "ops/catalogue.h"
#include "runtime/host.h"
#include "runtime/metrics.h"
#include "trace/cut.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

/// The engine calls Python, whose signal handlers and finalizers can read tensors. A run
/// started there could donate the buffers of the run that it interrupts.
class Exclusive {
 public:
  Exclusive() {
    if (is_running) throw Error("wholeop cannot run a program from inside another's run");
    lane_.is_running = is_running = true;
  }
  ~Exclusive() { lane_.is_running = is_running = false; }
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;

 private:
  static inline bool is_running = false;
  Lane& lane_ = lane();
};

template <typename T>
std::uint64_t bits_as(const ir::Number& number) {
  const T value = ir::number_as<T>(number);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  return bits;
}

std::uint64_t scalar_bits(const ir::Number& number, ir::DType dtype) {
  if (dtype == ir::DType::F32) return bits_as<float>(number);
  if (dtype == ir::DType::F64) return bits_as<double>(number);
  return dtype == ir::DType::Bool ? bits_as<bool>(number) : bits_as<std::int64_t>(number);
}

Handle packed_scalars(const compiler::Graph& graph, const std::vector<size_t>& packed) {
  std::vector<std::uint64_t> bits(packed.size());
  std::ranges::transform(packed, bits.begin(), [&](size_t index) {
    const compiler::Graph::Value& value = graph.values[index];
    return scalar_bits(value.number.value_or(false), value.type->dtype);
  });
  return runtime::engine().upload({ir::DType::U32, {std::ssize(bits), 2}}, bits.data());
}

std::vector<Handle> arguments_of(const Cut& cut, const runtime::Program& program) {
  // An optimizer passes the same few scalars for every parameter.
  std::map<std::pair<ir::DType, std::uint64_t>, Handle> scalars;
  std::vector<Handle> arguments;
  arguments.reserve(program.arguments.size());
  for (const size_t index : program.arguments) {
    if (index == compiler::kPackedScalars) {
      arguments.push_back(packed_scalars(cut.graph, program.packed));
      continue;
    }
    const compiler::Graph::Value& value = cut.graph.values[index];
    if (!value.number) {
      arguments.push_back(cut.values[index]->buffer);
      continue;
    }
    const std::uint64_t bits = scalar_bits(*value.number, value.type->dtype);
    Handle& buffer = scalars[{value.type->dtype, bits}];
    if (!buffer) buffer = runtime::engine().upload(*value.type, &bits);
    arguments.push_back(buffer);
  }
  return arguments;
}

void discard(Value& value, const std::shared_ptr<const Error>& error) {
  value.node.reset();
  value.buffer.reset();
  value.error = error;
}

void taint_descendants(const Cut& cut, size_t node, const std::shared_ptr<const Error>& error,
                       Failure& failure) {
  const compiler::Graph& graph = cut.graph;
  std::vector<bool> tainted(graph.values.size());
  for (size_t i = node; i < graph.nodes.size(); ++i) {
    const auto is_tainted = [&](size_t value) { return tainted[value]; };
    if (i != node && std::ranges::none_of(graph.nodes[i].operands, is_tainted)) continue;
    for (const size_t result : graph.nodes[i].results) tainted[result] = true;
  }
  for (const size_t output : graph.outputs) {
    if (tainted[output]) failure.tainted.emplace_back(cut.values[output], error);
  }
}

/// Two numbers for each check: whether it failed, and for which index.
std::vector<std::int64_t> flags_of(const runtime::Program& program, runtime::Engine::Run& run) {
  std::vector<std::int64_t> flags(2 * program.checks.size());
  const auto fetch = [&] {
    runtime::engine().download(run.results.back(), {ir::DType::I64, {std::ssize(flags)}},
                               flags.data());
  };
  try {
    if (!flags.empty()) fetch();
  } catch (...) {
    // Ctrl-C must not let a bad index through.
    run.interruption = std::current_exception();
    fetch();
  }
  return flags;
}

/// A check of another thread's fails in that thread, and only its results are discarded here.
std::optional<Failure> failed_checks(const Cut& cut, const runtime::Program& program,
                                     const std::vector<std::int64_t>& flags) {
  std::map<Lane*, Failure> failures;
  for (size_t i = 0; i < program.checks.size(); ++i) {
    if (flags[2 * i] == 0) continue;
    const auto& [index, check] = program.checks[i];
    const compiler::Graph::Node& node = cut.graph.nodes[index];
    const std::string place = node.checked_at->empty() ? "in backward" : "at " + *node.checked_at;
    const auto error = std::make_shared<const Error>(failure(
        *node.call, check, flags[2 * i + 1],
        "\n  recorded " + place +
            "; the results that depend on it were discarded, and later changes were undone"));
    const Node& recorded = *cut.nodes[node.source];
    Lane* const owner = lane_of(recorded);
    Failure& failure = failures[owner];
    if (!failure.thrown) {
      failure.thrown = std::make_exception_ptr(*error);
      if (owner != nullptr) failure.from = owner->journal.savepoint(start_of(recorded));
    }
    taint_descendants(cut, index, error, failure);
  }

  std::optional<Failure> own;
  for (auto& [owner, failure] : failures) {
    if (owner == &lane()) {
      own = std::move(failure);
      continue;
    }
    discard_tainted(failure);
    if (owner == nullptr || (owner->failure && *owner->failure->from < *failure.from)) continue;
    owner->journal.roll_back(*failure.from);
    owner->failure = std::move(failure);
  }
  return own;
}

void keep_results(const Cut& cut, const runtime::Program& program, runtime::Engine::Run& run) {
  for (const auto& node : cut.nodes) node->has_run = true;
  for (size_t i = 0; i < cut.graph.outputs.size(); ++i) {
    Value& output = *cut.values[cut.graph.outputs[i]];
    output.buffer = std::move(run.results[i]);
    output.node.reset();
    if (output.sharding == nullptr && !program.shardings.empty() && is_split(program.shardings[i]))
      output.sharding = program.shardings[i];
  }
}

void forget_checks(const Nodes& nodes) {
  for (const auto& node : nodes) {
    Lane* const owner = node->checked_at ? lane_of(*node) : nullptr;
    if (owner == nullptr) continue;
    const auto found = std::ranges::find(owner->checks, node, &Lane::Check::node);
    if (found != owner->checks.end()) owner->checks.erase(found);
  }
}

void report_findings(const runtime::Program& program, const Handle& buffer) {
  constexpr std::int64_t kFields = sizeof(compiler::Deviation) / sizeof(double);
  std::vector<compiler::Deviation> deviations(program.comparisons.size());
  runtime::engine().download(buffer, {ir::DType::F64, {kFields * std::ssize(deviations)}},
                             deviations.data());
  runtime::Findings findings;
  for (size_t i = 0; i < deviations.size(); ++i)
    findings.emplace_back(program.comparisons[i], deviations[i]);
  runtime::findings_reader()(findings);
}

/// Sets `interruption` to what must be thrown once the results are safe.
std::optional<Failure> run_cut(Cut cut, Cause cause, std::exception_ptr& interruption) {
  if (cut.nodes.empty()) return std::nullopt;
  std::shared_ptr<const runtime::Program> program;
  runtime::Engine::Run run;
  std::vector<std::int64_t> flags;
  try {
    const Unlocked unlocked;
    program = runtime::program_for(cut.graph);
    run = launch(*program, arguments_of(cut, *program), cut.graph.outputs.size(), cause);
    flags = flags_of(*program, run);
  } catch (...) {
    for (const ValueRef& value : cut.values) {
      if (value) value->is_spent = false;
    }
    const std::exception_ptr thrown = std::current_exception();
    for (const auto& [input, output] : cut.graph.donations)
      discard_if_lost(*cut.values[input], thrown);
    if (runtime::host().is_interruption(thrown)) throw;
    return Failure{
        .thrown = thrown, .from = std::make_shared<const Time>(kNever), .unrun = cut.nodes};
  }
  keep_results(cut, *program, run);
  std::optional<Failure> failure = failed_checks(cut, *program, flags);
  forget_checks(cut.nodes);
  interruption = run.interruption;
  return failure;
}

}  // namespace

std::optional<Failure> attempt(const std::vector<ValueRef>& roots, const Nodes& more, Cause cause) {
  if (more.empty() &&
      std::ranges::none_of(roots, [](const ValueRef& root) { return root->node != nullptr; }))
    return std::nullopt;
  Lane& own = lane();
  std::exception_ptr interruption;
  std::optional<Failure> failure;
  {
    const Exclusive exclusive;
    runtime::Span span = runtime::host().profiled("cut");
    Cut cut = cut_to_run(roots, more, own.journal);
    span.reset();
    failure = run_cut(std::move(cut), cause, interruption);
  }
  if (failure && !failure->unrun.empty()) return failure;
  // Those that depend on a discarded value were left out.
  forget_checks(more);
  commit_lanes();
  if (!interruption) return failure;
  if (!failure) std::rethrow_exception(interruption);
  failure->thrown = interruption;
  return failure;
}

Handle evaluate(const ValueRef& value) {
  if (value->buffer) return value->buffer;
  const Exclusive exclusive;
  Cut cut = cut_to_show({value});
  const Unlocked unlocked;
  const std::shared_ptr<const runtime::Program> program = runtime::program_for(cut.graph);
  const runtime::Engine::Run run = launch(*program, arguments_of(cut, *program), 1, Cause::Read);
  if (run.interruption) std::rethrow_exception(run.interruption);
  return run.results.front();
}

runtime::Engine::Run launch(const runtime::Program& program, const std::vector<Handle>& arguments,
                            size_t outputs, Cause cause) {
  const auto start = std::chrono::steady_clock::now();
  runtime::Engine::Run run = runtime::engine().run(program.executable, arguments);
  ++recording().runs;
  if (program.is_interpreted) ++runtime::metrics().interpreted;
  runtime::metrics().count_execution(program.outcomes, std::chrono::steady_clock::now() - start);
  try {
    if (!program.comparisons.empty()) report_findings(program, run.results[outputs]);
    if (runtime::run_reader()) runtime::run_reader()(program.number, program.uses, cause);
  } catch (...) {
    run.interruption = std::current_exception();
  }
  return run;
}

void discard_tainted(const Failure& failure) {
  for (const auto& [weak, error] : failure.tainted) {
    if (const ValueRef value = weak.lock(); value && !value->error) discard(*value, error);
  }
}

void discard_if_lost(Value& value, const std::exception_ptr& thrown) {
  if (!runtime::engine().is_lost(value.buffer)) return;
  discard(value, std::make_shared<const Error>(
                     std::string("this tensor was being overwritten by a program that failed: ") +
                     error_from(thrown).what()));
}

Error error_from(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return error;
  } catch (const std::exception& other) {
    const std::string what = other.what();
    return Error(what.substr(0, what.find('\n')));
  }
}

Error failure(const ops::Call& call, const ops::Check& check, std::int64_t index,
              const std::string& more) {
  const std::string start = call.entry->name + ": ";
  const std::optional<ops::Bound>& bound = check.bound;
  if (!bound) return Error(start + check.message + more);
  return Error(
      start + "index " + std::to_string(index) + " is out of range for " + bound->extent + more,
      bound->is_runtime_error ? Error::Kind::IndexAndRuntime : Error::Kind::Index);
}

}  // namespace wholeop::trace
