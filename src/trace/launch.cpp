#include "trace/launch.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <ranges>
#include <utility>

#include "ops/catalogue.h"
#include "runtime/host.h"
#include "runtime/metrics.h"
#include "trace/cut.h"
#include "trace/deferral.h"
#include "trace/parts.h"
#include "trace/pieces.h"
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

/// A cut, with its graph once that has been needed.
struct Work {
  [[nodiscard]] const ir::Type& type(size_t index) const {
    return graph ? *graph->values[index].type : cut.values[index]->type;
  }
  [[nodiscard]] const std::optional<ir::Number>& number(size_t index) const {
    return graph ? graph->values[index].number : cut.values[index]->number;
  }
  [[nodiscard]] std::uint64_t bits(size_t index) const {
    return compiler::bits_of(number(index).value_or(false), type(index).dtype);
  }

  Cut cut;
  std::optional<compiler::Graph> graph;
};

Handle packed_scalars(const Work& work, const std::vector<size_t>& packed) {
  std::vector<std::uint64_t> bits(packed.size());
  std::ranges::transform(packed, bits.begin(), [&](size_t index) { return work.bits(index); });
  return runtime::engine().upload({ir::DType::U32, {std::ssize(bits), 2}}, bits.data());
}

std::vector<Handle> arguments_of(const Work& work, const runtime::Program& program) {
  // An optimizer passes the same few scalars for every parameter.
  std::map<std::pair<ir::DType, std::uint64_t>, Handle> scalars;
  std::vector<Handle> arguments;
  arguments.reserve(program.arguments.size());
  for (const size_t index : program.arguments) {
    if (index == compiler::kPackedScalars) {
      arguments.push_back(packed_scalars(work, program.packed));
    } else if (!work.number(index)) {
      arguments.push_back(work.cut.values[index]->buffer);
    } else {
      const std::uint64_t bits = work.bits(index);
      Handle& buffer = scalars[{work.type(index).dtype, bits}];
      if (!buffer) buffer = runtime::engine().upload(work.type(index), &bits);
      arguments.push_back(buffer);
    }
  }
  return arguments;
}

runtime::Engine::Run launch(const runtime::Program& program, const Work& work, Cause cause) {
  std::vector<ir::Number> numbers(program.uncompiled ? program.packed.size() : 0);
  for (size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = work.number(program.packed[i]).value_or(false);
  return trace::launch(program, arguments_of(work, program), work.cut.outputs.size(), cause,
                       numbers);
}

void discard(Value& value, const std::shared_ptr<const Error>& error) {
  value.node.reset();
  value.buffer.reset();
  value.error = error;
}

void taint_descendants(const Cut& cut, const compiler::Graph& graph, size_t node,
                       const std::shared_ptr<const Error>& error, Failure& failure) {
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
std::optional<Failure> failed_checks(Work& work, const runtime::Program& program,
                                     const std::vector<std::int64_t>& flags) {
  std::map<Lane*, Failure> failures;
  for (size_t i = 0; i < program.checks.size(); ++i) {
    if (flags[2 * i] == 0) continue;
    const auto& [index, check] = program.checks[i];
    if (!work.graph) work.graph = work.cut.graph();
    const compiler::Graph::Node& node = work.graph->nodes[index];
    const std::string place = node.checked_at->empty() ? "in backward" : "at " + *node.checked_at;
    const auto error = std::make_shared<const Error>(failure(
        *node.call, check, flags[2 * i + 1],
        "\n  recorded " + place +
            "; the results that depend on it were discarded, and later changes were undone"));
    const Node& recorded = *work.cut.nodes[node.source];
    Lane* const owner = lane_of(recorded);
    Failure& failure = failures[owner];
    if (!failure.thrown) {
      failure.thrown = std::make_exception_ptr(*error);
      if (owner != nullptr) failure.from = owner->journal.savepoint(start_of(recorded));
    }
    taint_descendants(work.cut, *work.graph, index, error, failure);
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
  for (size_t i = 0; i < cut.outputs.size(); ++i) {
    Value& output = *cut.values[cut.outputs[i]];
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

/// What became of a cut.
struct Outcome {
  std::optional<Failure> failure;
  /// What must be thrown once the results are safe.
  std::exception_ptr interruption;
  /// If there are any, nothing has run, and these are to be computed first, one after the other.
  std::vector<std::vector<ValueRef>> parts;
  /// The start of the last backward pass among those, which is undone whole if one fails.
  Savepoint pass;
};

Outcome divided(const Cut& cut, const compiler::Graph& graph) {
  Outcome outcome{.parts = pieces_of(cut, graph)};
  if (outcome.parts.empty()) return {.parts = parts_of(cut, graph)};
  for (const auto& node : std::views::reverse(cut.nodes)) {
    if (!node->pass || node->owner != lane().nodes) continue;
    outcome.pass = lane().journal.savepoint(node->pass->start);
    break;
  }
  return outcome;
}

/// A read on another device would wait for all that is queued there, which would then idle while
/// the rest of the step is recorded. Integers come out the same on the host.
bool can_answer_on_host(const Cut& cut) {
  runtime::Engine& engine = runtime::engine();
  if (engine.target().is_host() || runtime::interpreting() == runtime::Interpreting::Never)
    return false;
  const auto gives_counts = [](const auto& node) {
    return !node->call->entry->is_users() &&
           std::ranges::all_of(node->call->results, runtime::is_counts, &ops::Result::type);
  };
  const auto is_at_hand = [&](const ValueRef& value) {
    if (!value) return true;
    return value->sharding == nullptr && (!value->buffer || (runtime::is_counts(value->type) &&
                                                             engine.is_on_host(value->buffer)));
  };
  return std::ranges::all_of(cut.nodes, gives_counts) &&
         std::ranges::all_of(cut.values, is_at_hand);
}

Outcome run_cut(Cut given, Cause cause, bool may_divide) {
  if (given.nodes.empty()) return {};
  given.stays_on_host = cause == Cause::Read && can_answer_on_host(given);
  Work work{std::move(given)};
  const Cut& cut = work.cut;
  std::shared_ptr<const runtime::Program> program;
  runtime::Engine::Run run;
  std::vector<std::int64_t> flags;
  try {
    const runtime::Trace trace = cut.trace();
    program = recall(trace);
    if (!program) {
      const runtime::Span span = runtime::host().profiled("fuse");
      work.graph = cut.graph();
      if (Outcome apart = may_divide ? divided(cut, *work.graph) : Outcome();
          !apart.parts.empty()) {
        cut.spare();
        return apart;
      }
    }
    const Unlocked unlocked;
    if (work.graph) program = program_for(*work.graph, trace);
    run = launch(*program, work, cause);
    flags = flags_of(*program, run);
  } catch (...) {
    cut.spare();
    const std::exception_ptr thrown = std::current_exception();
    for (const auto& [input, output] : cut.donations) discard_if_lost(*cut.values[input], thrown);
    if (runtime::host().is_interruption(thrown)) throw;
    return {Failure{
        .thrown = thrown, .from = std::make_shared<const Time>(kNever), .unrun = cut.nodes}};
  }
  keep_results(cut, *program, run);
  Outcome outcome{failed_checks(work, *program, flags), run.interruption};
  forget_checks(cut.nodes);
  return outcome;
}

/// Logits that it defers are taken out of the roots.
Cut cut_without_logits(std::vector<ValueRef>& roots, const Nodes& more, Cause cause) {
  Cut cut = cut_to_run(roots, more, lane().journal);
  const std::vector<ValueRef> none;
  if (!defer_logits(cut, cause == Cause::Read ? roots : none)) return cut;
  cut.spare();
  cut = {};
  if (cause != Cause::Read) std::erase_if(roots, is_deferred);
  return cut_to_run(roots, more, lane().journal);
}

std::optional<Failure> attempt(std::vector<ValueRef> roots, const Nodes& more, Cause cause,
                               bool may_divide) {
  if (more.empty() &&
      std::ranges::none_of(roots, [](const ValueRef& root) { return root->node != nullptr; }))
    return std::nullopt;
  Outcome outcome;
  {
    const Exclusive exclusive;
    runtime::Span span = runtime::host().profiled("cut");
    Cut cut = may_divide ? cut_without_logits(roots, more, cause)
                         : cut_to_run(roots, more, lane().journal);
    span.reset();
    outcome = run_cut(std::move(cut), cause, may_divide);
  }
  auto& [failure, interruption, parts, pass] = outcome;
  for (std::vector<ValueRef>& part : parts) {
    failure = attempt(std::exchange(part, {}), {}, cause, false);
    if (failure && pass) failure->from = pass;
    if (failure) return failure;
  }
  pass.reset();
  if (!parts.empty()) return attempt(std::move(roots), more, cause, false);
  if (failure && !failure->unrun.empty()) return failure;
  // Those that depend on a discarded value were left out.
  forget_checks(more);
  commit_lanes();
  if (!interruption) return failure;
  if (!failure) std::rethrow_exception(interruption);
  failure->thrown = interruption;
  return failure;
}

}  // namespace

std::optional<Failure> attempt(const std::vector<ValueRef>& roots, const Nodes& more, Cause cause) {
  return attempt(roots, more, cause, true);
}

Handle evaluate(const ValueRef& value) {
  if (value->buffer) return value->buffer;
  const Exclusive exclusive;
  Work work{cut_to_show({value})};
  compiler::Graph& graph = work.graph.emplace(work.cut.graph());
  graph.mesh = nullptr;  // An export's mesh may have no devices.
  const Unlocked unlocked;
  const runtime::Engine::Run run = launch(*runtime::program_for(graph), work, Cause::Read);
  if (run.interruption) std::rethrow_exception(run.interruption);
  return run.results.front();
}

runtime::Engine::Run launch(const runtime::Program& program, const std::vector<Handle>& arguments,
                            size_t outputs, Cause cause, std::span<const ir::Number> numbers) {
  const auto start = std::chrono::steady_clock::now();
  runtime::Engine& engine = runtime::engine();
  runtime::Engine::Run run = program.uncompiled
                                 ? engine.interpret(*program.uncompiled, arguments, numbers)
                                 : engine.run(program.executable, arguments);
  ++recording().runs;
  if (program.uncompiled) ++runtime::metrics().interpreted;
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
