#include "trace/tape.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "compiler/lower/for_iree.h"
#include "compiler/lower/lower.h"
#include "ops/catalogue.h"
#include "runtime/host.h"
#include "trace/cut.h"
#include "trace/execute.h"
#include "trace/launch.h"
#include "trace/record.h"
#include "trace/storage.h"

namespace wholeop::trace {
namespace {

/// More than a check on the inputs needs. A step that reads more of them depends on their data.
constexpr std::int64_t kLargestGuard = 16;

/// The tensors that the step uses, and that are no inputs, become constants.
void embed_constants(const Cut& cut, compiler::Graph& graph) {
  std::vector<bool> is_given(graph.values.size());
  for (const size_t input : graph.inputs) is_given[input] = true;
  std::vector<compiler::Graph::Node> constants;
  for (size_t i = 0; i < graph.values.size(); ++i) {
    graph.values[i].varies = false;
    if (i >= cut.values.size() || is_given[i] || !cut.values[i] || !cut.values[i]->buffer) continue;
    const Value& value = *cut.values[i];
    std::string bytes(value.type.elements() * byte_width(value.type.dtype), '\0');
    runtime::engine().download(value.buffer, value.type, bytes.data());
    constants.push_back({.call = ops::intern({.entry = &ops::entry("literal"),
                                              .attributes = {{"bytes", std::move(bytes)}},
                                              .results = {{0, value.type}}}),
                         .results = {i},
                         .options = graph.options,
                         .source = cut.nodes.size()});
  }
  graph.nodes.insert(graph.nodes.begin(), constants.begin(), constants.end());
}

/// State must come out split as it went in, or the next call could not take it.
void shard_as_donors(ir::Module& module) {
  ir::Distribution& distribution = module.distribution;
  if (distribution.mesh == nullptr) return;
  for (const auto& [argument, result] : module.main.donations) {
    ir::ShardingRef& given = distribution.arguments[argument];
    if (given == nullptr) given = distribution.results[result];
    distribution.results[result] = given;
  }
}

}  // namespace

Error Tape::refusal(const std::string& deed, const Remedy& remedy) const {
  const Lock lock;
  const std::string line = runtime::host().user_line();
  return Error("the step cannot be exported: " + (line.empty() ? "" : "at " + line + " ") + "it " +
               deed + ". " + remedy.in_export);
}

void Tape::refuse(const std::string& deed, const std::string& remedy) const {
  throw refusal(deed, {.in_export = remedy});
}

std::vector<ValueRef> Tape::enter(const std::vector<Given>& given) {
  if (is_exporting())
    throw Error("wholeop.export cannot be called inside a step that is being exported");
  std::vector<ValueRef> values;
  for (const Given& each : given) {
    if (each.is_known) values.push_back(each.value);
  }
  run(values, Cause::Read, lane().checked_nodes());
  for (const ValueRef& input : std::exchange(inputs_, {})) known_.at(input.get()).index.reset();
  guards_.clear();
  checked_.clear();
  for (const auto& [value, role, is_known] : given) {
    ValueRef input = value;
    if (input->error) throw Error(*input->error);
    if (role != Role::Buffer || !known_.contains(input.get()) || known_.at(input.get()).index) {
      input = std::make_shared<Value>(input->type);
      input->buffer = is_known ? value->buffer : nullptr;
      input->sharding = value->sharding;
    }
    known_[input.get()] = {input, role, inputs_.size()};
    inputs_.push_back(std::move(input));
  }
  push();
  return inputs_;
}

void Tape::require_readable(const Storage& storage) const {
  if (!set_aside.contains(&storage)) return;
  refuse("reaches a parameter or a buffer through a tensor that it took from the model beforehand",
         "Take it from the model inside the step.");
}

void Tape::require_writable(const Storage& storage) const {
  if (storage.birth() >= birth_) return;
  refuse("changes a tensor that is neither the model's nor the optimizer's",
         "Pass its model or optimizer to export, make it a buffer, or return the new value.");
}

std::vector<const Tape::Input*> Tape::inputs_of(const std::vector<ValueRef>& values) const {
  std::vector<const Input*> found;
  const auto visit = [&](const ValueRef& value) {
    if (const auto input = known_.find(value.get()); input != known_.end())
      found.push_back(&input->second);
  };
  std::ranges::for_each(values, visit);
  for (const auto& node : ancestors(values)) std::ranges::for_each(node->operands, visit);
  if (std::ranges::all_of(found, [](const Input* input) { return input->index.has_value(); }))
    return found;
  throw Error(
      "the step cannot be exported: it uses a tensor that an earlier call left behind, and that is "
      "no "
      "parameter, buffer or optimizer state. If that is a gradient, call optimizer.zero_grad() in "
      "the "
      "step. Otherwise make it a buffer.");
}

void Tape::read(const ValueRef& value, void* data) {
  const std::vector<const Input*> sources = inputs_of({value});
  const auto has = [&](Role role) { return std::ranges::count(sources, role, &Input::role) > 0; };
  if (has(Role::State) || has(Role::Gradient)) {
    refuse(
        "reads a value that depends on the weights, the optimizer or random numbers, as .item(), "
        "print and an if on a tensor do",
        "An export is one fixed program: return that tensor, or use torch.where.");
  }
  if (has(Role::Argument) &&
      (is_float(real_type(value->type.dtype)) || value->type.elements() > kLargestGuard)) {
    refuse("reads data of its inputs",
           "Only a check on them, which reads a few bools or integers, can become a guard. Use "
           "torch.where, or read them outside the step.");
  }
  if (!can_compute(value)) {
    refuse("reads a value that depends on an argument or a buffer on the meta device",
           "Give that tensor values, or use torch.where.");
  }
  runtime::engine().download(evaluate(value), value->type, data);
  if (sources.empty()) return;
  const ops::CallRef call =
      ops::intern({.entry = &ops::entry("guard"),
                   .operands = {{"self", value->type}, {"expected", value->type}},
                   .results = {{0, value->type}},
                   .has_value_checks = true});
  guards_.push_back(record(call, {value, literal(value->type, data)}).front());
  guards_.back()->node->checked_at =
      std::make_shared<const std::string>(runtime::host().user_line());
}

bool Tape::needs_backward(const ValueRef& value) const {
  return depends_on(value, [](const Input& input) { return input.role == Role::Gradient; }) ||
         std::ranges::any_of(ancestors({value}),
                             [](const auto& node) { return node->is_backward; });
}

bool Tape::needs_arguments(const ValueRef& value) const {
  return depends_on(value, [](const Input& input) { return input.role == Role::Argument; });
}

bool Tape::can_compute(const ValueRef& value) const {
  return !depends_on(value, [](const Input& input) { return !input.value->buffer; });
}

bool Tape::depends_on(const ValueRef& value, bool (*test)(const Input&)) const {
  const auto passes = [&](const ValueRef& each) {
    const auto found = known_.find(each.get());
    return found != known_.end() && test(found->second);
  };
  return passes(value) || std::ranges::any_of(ancestors({value}), [&](const auto& node) {
           return std::ranges::any_of(node->operands, passes);
         });
}

Tape::Step Tape::finish(const std::vector<ValueRef>& outputs,
                        const std::vector<size_t>& changed) const {
  const EngineLock engine;
  for (const ValueRef& guard : guards_) {
    for (const Input* input : inputs_of({guard})) {
      if (input->role != Role::Buffer || std::ranges::count(changed, input->index.value_or(0)) == 0)
        continue;
      throw Error("the step cannot be exported: at " + *guard->node->checked_at +
                  " it reads a buffer that it also changes. Use torch.where.");
    }
  }
  std::vector<ValueRef> roots = outputs;
  roots.insert(roots.end(), guards_.begin(), guards_.end());
  std::ignore = inputs_of(roots);
  for (const auto& node : checked_) std::ignore = inputs_of(node->operands);
  roots.insert(roots.end(), inputs_.begin(), inputs_.end());
  const Cut cut = cut_to_show(roots, checked_, inputs_);
  compiler::Graph graph = cut.graph();
  graph.inputs.assign(graph.outputs.end() - std::ssize(inputs_), graph.outputs.end());
  graph.outputs.resize(outputs.size());
  embed_constants(cut, graph);

  for (size_t i = 0; i < changed.size(); ++i) {
    if (known_.at(inputs_.at(changed[i]).get()).role != Role::Argument)
      graph.donations[graph.inputs[changed[i]]] = outputs.size() - changed.size() + i;
  }
  compiler::Lowered lowered = lower(graph, /*has_barriers=*/true);
  shard_as_donors(lowered.module);
  compiler::steer_around_iree(lowered.module);
  Step step{.module = std::move(lowered.module)};
  std::unordered_map<size_t, size_t> places;
  for (size_t i = 0; i < graph.inputs.size(); ++i) places[graph.inputs[i]] = i;
  for (const compiler::Graph::Node& node : graph.nodes) {
    Call& call = step.calls.emplace_back(Call{.name = node.call->entry->name});
    if (node.source < cut.nodes.size()) call.site = cut.nodes[node.source]->site;
    if (!node.operands.empty() && places.contains(node.operands[0]))
      call.input = places[node.operands[0]];
  }
  for (compiler::NodeCheck& check : lowered.checks)
    step.checks.push_back({check.node, std::move(check.check)});
  return step;
}

void Tape::close() {
  const EngineLock engine;
  // They share buffers with tensors that a later step may update in place.
  const auto error = std::make_shared<const Error>(
      "this tensor was made while wholeop.export recorded a step, and so has no value");
  for (auto& [address, input] : std::exchange(known_, {})) {
    input.value->buffer.reset();
    input.value->error = error;
  }
  inputs_.clear();
  guards_.clear();
  checked_.clear();
  seeding.reset();
}

}  // namespace wholeop::trace
