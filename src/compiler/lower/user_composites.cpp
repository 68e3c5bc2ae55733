#include "compiler/lower/user_composites.h"

#include <numeric>
#include <string>
#include <unordered_map>
#include <utility>

#include "ir/byte_key.h"
#include "ops/body.h"
#include "ops/emit.h"

namespace wholeop::compiler {
namespace {

using Indices = std::vector<std::size_t>;

/// A step as a node, but for its operands and results.
Graph::Node node_for(const Graph& graph, const Graph::Node& outer, const ops::Body::Step& step) {
  return {.call = step.call,
          .options = outer.options,
          .treatment = treatment(*step.call->entry, *outer.options, *graph.options),
          .checked_at = step.is_checked ? outer.checked_at : nullptr,
          .stage = outer.stage,
          .source = outer.source};
}

class Expander {
 public:
  Expander(const Graph& graph, const std::function<bool(const Graph::Node&)>& is_kept)
      : given_(graph), is_kept_(is_kept) {
    out_.graph = {.values = graph.values,
                  .inputs = graph.inputs,
                  .donations = graph.donations,
                  .options = graph.options,
                  .mesh = graph.mesh};
  }

  Expanded run() && {
    Indices renamed(given_.values.size());
    std::iota(renamed.begin(), renamed.end(), 0);
    for (source_ = 0; source_ < given_.nodes.size(); ++source_) {
      Graph::Node node = given_.nodes[source_];
      for (std::size_t& operand : node.operands) operand = renamed[operand];
      const Indices results = add(node);
      for (std::size_t i = 0; i < results.size(); ++i) renamed[node.results[i]] = results[i];
    }
    for (const std::size_t output : given_.outputs) out_.graph.outputs.push_back(renamed[output]);
    return std::move(out_);
  }

 private:
  Indices add(const Graph::Node& node) {
    if (node.call->entry->is_users() && !is_kept_(node)) return add_body(node);
    out_.graph.nodes.push_back(node);
    out_.sources.push_back(source_);
    return node.results;
  }

  Indices add_body(const Graph::Node& outer) {
    const ops::Body& body = *outer.call->body;
    Indices values = outer.operands;
    for (const ops::Body::Literal& literal : body.literals) values.push_back(add_literal(literal));
    for (const ops::Body::Step& step : body.steps) {
      Graph::Node node = node_for(given_, outer, step);
      for (const std::size_t operand : step.operands) node.operands.push_back(values[operand]);
      const Indices results = add_once(std::move(node));
      values.insert(values.end(), results.begin(), results.end());
    }
    Indices results;
    for (const std::size_t result : body.results) results.push_back(values[result]);
    return results;
  }

  Indices add_once(Graph::Node node) {
    ir::ByteKey key;
    // A check that fails discards what depends on its own source, so each source keeps its checks.
    key.add(node.call.get(), node.treatment, node.checked_at != nullptr ? source_ + 1 : 0);
    key.add_range(node.operands);
    if (const auto found = known_.find(key.str()); found != known_.end()) return found->second;
    for (const ops::Result& result : node.call->results) {
      node.results.push_back(add_value({.type = &result.type}));
    }
    const Indices results = add(node);
    return known_[key.str()] = results;
  }

  std::size_t add_literal(const ops::Body::Literal& literal) {
    ir::ByteKey key;
    key.add(literal.type.dtype, literal.number.index());
    std::visit([&](auto number) { key.add(number); }, literal.number);
    const auto [found, is_new] = literals_.try_emplace(key.str());
    if (is_new) found->second = add_value({.type = &literal.type, .number = literal.number});
    return found->second;
  }

  std::size_t add_value(const Graph::Value& value) {
    out_.graph.values.push_back(value);
    return out_.graph.values.size() - 1;
  }

  const Graph& given_;
  const std::function<bool(const Graph::Node&)>& is_kept_;
  Expanded out_;
  std::size_t source_ = 0;
  std::unordered_map<std::string, Indices> known_;
  std::unordered_map<std::string, std::size_t> literals_;
};

ir::Values emit_body(ir::Builder& builder, const Graph& graph, const Graph::Node& outer,
                     const ir::Values& operands) {
  return outer.call->body->emit(
      builder, operands,
      [&](const ops::Body::Step& step, const ir::Values& given, const auto& constants) {
        const Graph::Node node = node_for(graph, outer, step);
        const bool is_inline = node.treatment == Treatment::Inline;
        if (step.call->entry->is_users()) {
          return (is_inline ? emit_body : emit_user_composite)(builder, graph, node, given);
        }
        return is_inline ? ir::Values() : ops::emit(builder, *step.call, given, constants);
      });
}

}  // namespace

void for_each_call(const Graph& graph, const Graph::Node& node,
                   const std::function<void(const ops::Entry&, Treatment)>& visit) {
  visit(*node.call->entry, node.treatment);
  if (!node.call->entry->is_users()) return;
  for (const ops::Body::Step& step : node.call->body->steps) {
    for_each_call(graph, node_for(graph, node, step), visit);
  }
}

Expanded expand(const Graph& graph, const std::function<bool(const Graph::Node&)>& is_kept) {
  return Expander(graph, is_kept).run();
}

ir::Values emit_user_composite(ir::Builder& builder, const Graph& graph, const Graph::Node& node,
                               const ir::Values& operands) {
  const ops::Call& call = *node.call;
  // A body also depends on what is no attribute, such as whether a module is training.
  ir::ByteKey identity;
  identity.add(&call);
  for_each_call(graph, node, [&](const ops::Entry&, Treatment each) {
    identity.add(each == Treatment::Inline);
  });
  return builder.composite({.name = call.entry->name,
                            .version = call.entry->version,
                            .attributes = call.attributes,
                            .identity = identity.str()},
                           operands, call.result_types(),
                           [&](ir::Builder& inner, const ir::Values& arguments) {
                             return emit_body(inner, graph, node, arguments);
                           });
}

}  // namespace wholeop::compiler
