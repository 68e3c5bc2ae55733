#include "trace/execute.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <span>
#include <utility>

#include "ops/catalogue.h"
#include "trace/capture.h"
#include "trace/cut.h"
#include "trace/findings.h"
#include "trace/metrics.h"
#include "trace/program_cache.h"
#include "trace/record.h"
#include "trace/storage.h"
#include "trace/tape.h"

namespace wholeop::trace {
namespace {

// XLA's compile time grows faster than the depth of a program.
constexpr std::int64_t kDeepest = 4096;
constexpr std::int64_t kMostNodes = 100'000;

/// The nodes that are shelved or captured, which another sync would not run either.
std::int64_t left_by_sync = 0;

/// The engine calls Python, whose signal handlers and finalizers can read tensors. A run
/// started there could donate the buffers of the run that it interrupts.
class Exclusive {
 public:
  Exclusive() {
    if (is_running) throw Error("wholeop cannot run a program from inside another's run");
    is_running = true;
  }
  ~Exclusive() { is_running = false; }
  Exclusive(const Exclusive&) = delete;
  Exclusive& operator=(const Exclusive&) = delete;

 private:
  static inline bool is_running = false;
};

LoopFinder& loops() {
  static auto& finder = *new LoopFinder;
  return finder;
}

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

std::vector<Handle> arguments_of(const Cut& cut, const Program& program) {
  // An optimizer passes the same few scalars for every parameter.
  std::map<std::pair<ir::DType, std::uint64_t>, Handle> scalars;
  std::vector<Handle> arguments;
  arguments.reserve(program.arguments.size());
  for (const size_t index : program.arguments) {
    const passes::Graph::Value& value = cut.graph.values[index];
    if (!value.number) {
      arguments.push_back(cut.values[index]->buffer);
      continue;
    }
    const std::uint64_t bits = scalar_bits(*value.number, value.type->dtype);
    Handle& buffer = scalars[{value.type->dtype, bits}];
    if (!buffer) buffer = engine().upload(*value.type, &bits);
    arguments.push_back(buffer);
  }
  return arguments;
}

void poison(Value& value, const std::shared_ptr<const Error>& error) {
  value.node.reset();
  value.buffer.reset();
  value.error = error;
}

void poison_descendants(const Cut& cut, size_t node, const std::shared_ptr<const Error>& error) {
  const passes::Graph& graph = cut.graph;
  std::vector<bool> tainted(graph.values.size());
  for (size_t i = node; i < graph.nodes.size(); ++i) {
    const auto is_tainted = [&](size_t value) { return tainted[value]; };
    if (i != node && std::ranges::none_of(graph.nodes[i].operands, is_tainted)) continue;
    for (const size_t result : graph.nodes[i].results) tainted[result] = true;
  }
  for (const size_t output : graph.outputs) {
    Value& value = *cut.values[output];
    if (tainted[output] && !value.error) poison(value, error);
  }
}

/// Discards what depends on a check that failed, and throws.
void enforce_checks(const Cut& cut, const Program& program, Engine::Run& run) {
  std::vector<std::int64_t> flags(2 * program.checks.size());
  const auto fetch = [&] {
    engine().download(run.results.back(), {ir::DType::I64, {std::ssize(flags)}}, flags.data());
  };
  try {
    fetch();
  } catch (...) {
    // Ctrl-C must not let a bad index through.
    run.interruption = std::current_exception();
    fetch();
  }

  std::shared_ptr<const Error> first;
  for (size_t i = 0; i < program.checks.size(); ++i) {
    if (flags[2 * i] == 0) continue;
    const auto& [index, check] = program.checks[i];
    const passes::Graph::Node& node = cut.graph.nodes[index];
    const std::string place = node.checked_at->empty() ? "in backward" : "at " + *node.checked_at;
    const auto error = std::make_shared<const Error>(
        failure(*node.call, check, flags[2 * i + 1],
                "\n  recorded " + place + "; the results that depend on it were discarded"));
    poison_descendants(cut, index, error);
    if (!first) first = error;
  }
  if (first) throw Error(*first);
}

void report_findings(const Program& program, const Handle& buffer) {
  constexpr std::int64_t kFields = sizeof(passes::Deviation) / sizeof(double);
  std::vector<passes::Deviation> deviations(program.comparisons.size());
  engine().download(buffer, {ir::DType::F64, {kFields * std::ssize(deviations)}},
                    deviations.data());
  Findings findings;
  for (size_t i = 0; i < deviations.size(); ++i)
    findings.emplace_back(program.comparisons[i], deviations[i]);
  findings_reader()(findings);
}

/// Leaves the work pending, but to those who ask for it, so that it does not fail every later sync.
void shelve(const Cut& cut) {
  static const auto& for_ever = *new std::shared_ptr<const void>(std::make_shared<bool>());
  for (const auto& node : cut.nodes) node->shelved_by = for_ever;
}

void refuse_in_capture() {
  if (const Capture* capture = Capture::current()) {
    capture->refuse(
        "reads the values of a tensor, as .item(), .cpu(), print and an if on a tensor do",
        "Read them outside it and pass the result as an argument, or use torch.where.");
  }
}

void require_transferable(const ir::Type& type) {
  constexpr std::int64_t kMostDimensions = 64;  // As for NumPy, and for most of eager's ops.
  if (type.rank() <= kMostDimensions) return;
  throw Error("wholeop moves tensors of up to " + std::to_string(kMostDimensions) +
              " dimensions, not " + std::to_string(type.rank()));
}

template <typename T>
ops::IndexRange range_of(const void* data, std::int64_t count) {
  ops::IndexRange range;
  for (const T value : std::span(static_cast<const T*>(data), count)) range.add(value);
  return range;
}

}  // namespace

Engine::Run launch(const Program& program, const std::vector<Handle>& arguments, size_t outputs,
                   Cause cause) {
  const auto start = std::chrono::steady_clock::now();
  Engine::Run run = engine().run(program.executable, arguments);
  ++recording().runs;
  if (program.is_interpreted) ++metrics().interpreted;
  metrics().count_execution(program.outcomes, std::chrono::steady_clock::now() - start);
  try {
    if (!program.comparisons.empty()) report_findings(program, run.results[outputs]);
    if (run_reader()) run_reader()(program.number, program.uses, cause);
  } catch (...) {
    run.interruption = std::current_exception();
  }
  return run;
}

Handle evaluate(const ValueRef& value) {
  if (value->buffer) return value->buffer;
  const Exclusive exclusive;
  Cut cut = cut_to_show({value});
  const std::shared_ptr<const Program> program = program_for(cut.graph);
  const Engine::Run run = launch(*program, arguments_of(cut, *program), 1, Cause::Read);
  if (run.interruption) std::rethrow_exception(run.interruption);
  return run.results.front();
}

void run(const std::vector<ValueRef>& roots, Cause cause) {
  refuse_in_capture();
  if (std::ranges::none_of(roots, [](const ValueRef& root) { return root->node != nullptr; }))
    return;
  const Exclusive exclusive;
  Handle span = engine().profiled("cut");
  Cut cut = cut_to_run(roots);
  span.reset();
  if (cut.graph.outputs.empty()) return;
  const std::shared_ptr<const Program> program = program_for(cut.graph);
  const std::vector<Handle> arguments = arguments_of(cut, *program);

  Engine::Run run;
  try {
    run = launch(*program, arguments, cut.graph.outputs.size(), cause);
  } catch (const Error& failure) {
    const auto error = std::make_shared<const Error>(failure);
    for (const size_t output : cut.graph.outputs) poison(*cut.values[output], error);
    throw;
  } catch (...) {
    if (program->is_repeatable) shelve(cut);
    throw;
  }
  for (size_t i = 0; i < cut.graph.outputs.size(); ++i) {
    Value& output = *cut.values[cut.graph.outputs[i]];
    output.buffer = std::move(run.results[i]);
    output.node.reset();
    if (output.sharding == nullptr && !program->shardings.empty() &&
        is_split(program->shardings[i]))
      output.sharding = program->shardings[i];
  }
  if (!program->checks.empty()) enforce_checks(cut, *program, run);
  if (run.interruption) std::rethrow_exception(run.interruption);
}

void sync(Cause cause) {
  refuse_in_capture();
  if (Tape::current() != nullptr) return;
  recording().depth = 0;
  loops() = {};
  run(Storage::pending_values(), cause);
  left_by_sync = pending_node_count();
}

void sync_if_large() {
  if (Capture::current() != nullptr) return;
  if (recording().depth >= kDeepest || pending_node_count() - left_by_sync >= kMostNodes)
    sync(Cause::Size);
}

void sync_if_due(const LoopFinder::Event& event) {
  if (Capture::current() != nullptr || Tape::current() != nullptr) return;
  if (loops().is_turn_over(event)) {
    LoopFinder next = loops().next_turn();
    sync(Cause::Loop);
    loops() = std::move(next);
  }
  sync_if_large();
  loops().add(event);
}

void prepare_read(const ValueRef& value) {
  refuse_in_capture();
  if (pending_node_count() == 0 || Tape::current() != nullptr) return;
  std::vector<ValueRef> roots = Storage::pending_values();
  std::erase_if(roots, [&](const ValueRef& root) {
    const Node& node = *root->node;
    return node.is_backward ? !value->node : !node.needs_check;
  });
  roots.push_back(value);
  run(roots);
}

ValueRef upload(const ir::Type& type, const void* data) {
  require_transferable(type);
  const std::int64_t bytes = type.elements() * byte_width(type.dtype);
  ValueRef value;
  if (Capture::current() != nullptr) {
    value = literal(type, data);
  } else {
    value = std::make_shared<Value>(type);
    value->buffer = engine().upload(type, data);
  }
  recording().uploaded_bytes += bytes;
  if (type.dtype == ir::DType::I64) value->range = range_of<std::int64_t>(data, type.elements());
  if (type.dtype == ir::DType::I32) value->range = range_of<std::int32_t>(data, type.elements());
  return value;
}

void download(const ValueRef& value, void* data) {
  require_transferable(value->type);
  refuse_in_capture();
  if (Tape* const tape = Tape::current()) {
    tape->read(value, data);
    return;
  }
  run({value});
  if (value->error) throw Error(*value->error);
  engine().download(value->buffer, value->type, data);
}

std::string program_text(const std::vector<ValueRef>& values, bool with_kernels) {
  refuse_in_capture();
  const Cut cut = cut_to_show(values);
  return engine().pretty(print(with_kernels ? finish(cut.graph, current_target()).lowered.module
                                            : lower(cut.graph).module));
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
