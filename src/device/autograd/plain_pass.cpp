#include "device/autograd/plain_pass.h"

#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <functional>
#include <optional>
#include <queue>
#include <string>
#include <typeinfo>
#include <utility>
#include <vector>

#include "device/autograd/make_node.h"
#include "device/autograd/observers.h"
#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/profiling.h"
#include "device/backend/steps.h"
#include "device/backend/tensor.h"
#include "device/record/sums.h"
#include "trace/sink.h"

namespace wholeop::device {
namespace {

using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::Node;
using torch::autograd::variable_list;

/// Python code may ask the engine which node runs, and which will.
class PythonFinder {
 public:
  [[nodiscard]] bool may_call_python(Node& node) const {
    if (has_hooks(node) || node.tensor_post_acc_grad_hooks() || is_in_python(node)) return true;
    if (typeid(node) == typeid(torch::autograd::AccumulateGrad)) return false;
    // Only for this thread's ops on the device is it known that they saved without hooks.
    if (node.thread_id() != thread_ || node.sequence_nr() < first_node_ || node.device() != kDevice)
      return true;
    for (size_t i = 0; i < node.num_inputs(); ++i) {
      if (node.input_metadata(i).is_tensor_subclass()) return true;
    }
    if (typeid(node) != typeid(torch::autograd::CopySlices)) return false;
    const auto& wrapped = static_cast<const torch::autograd::CopySlices&>(node).fn;
    return wrapped && is_in_python(*wrapped);
  }

 private:
  std::uint64_t thread_ = at::RecordFunction::currentThreadId();
  std::uint64_t first_node_ = first_node_without_hooks();
};

/// The nodes that a pass reaches.
struct PassGraph {
  struct Counts {
    /// Where its edges begin among the targets.
    std::uint32_t first_edge = 0;
    /// The edges into it that have not been followed.
    std::uint32_t awaited = 0;
  };

  std::vector<Node*> nodes;
  std::vector<Counts> counts;
  /// For each valid edge, the index of the node that it leads to. The roots come first.
  std::vector<std::uint32_t> targets;
};

std::optional<PassGraph> plain_graph_from(const edge_list& roots) {
  PassGraph graph;
  ska::flat_hash_map<const Node*, std::uint32_t> indices;
  const auto add = [&](const edge_list& edges) {
    for (const Edge& edge : edges) {
      if (!edge.is_valid()) continue;
      const auto [found, is_new] = indices.emplace(edge.function.get(), graph.nodes.size());
      if (is_new) {
        graph.nodes.push_back(edge.function.get());
        graph.counts.emplace_back();
      }
      ++graph.counts[found->second].awaited;
      graph.targets.push_back(found->second);
    }
  };
  add(roots);
  const PythonFinder finder;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (finder.may_call_python(*graph.nodes[i])) return std::nullopt;
    graph.counts[i].first_edge = graph.targets.size();
    add(graph.nodes[i]->next_edges());
  }
  return graph;
}

void accumulate(at::Tensor& sum, at::Tensor part) {
  if (!part.defined()) return;
  sum = sum.defined() ? sum_of_gradients(sum, part) : std::move(part);
}

/// A hook on a single saved tensor is not found beforehand, and may add others meanwhile.
variable_list evaluate(Node& node, variable_list inputs, bool keeps_graph) {
  for (const auto& hook : node.tensor_pre_hooks()) inputs = (*hook)(inputs);
  for (const auto& [place, hook] : node.retains_grad_hooks()) inputs = (*hook)(inputs);
  for (const auto& hook : node.pre_hooks()) inputs = (*hook)(inputs);
  if (!keeps_graph) node.will_release_variables();
  const variable_list shown = node.post_hooks().empty() ? variable_list() : inputs;
  variable_list outputs = node(std::move(inputs));
  torch::autograd::validate_outputs(node.next_edges(), outputs, [&](const std::string& problem) {
    return "Function " + node.name() + " returned an " + problem;
  });
  for (const auto& hook : node.post_hooks()) outputs = (*hook)(outputs, shown);
  if (!keeps_graph) node.release_variables();
  return outputs;
}

class PlainPass final : public Node {
 public:
  PlainPass(edge_list roots, PassGraph graph)
      : roots_(std::move(roots)), graph_(std::move(graph)) {}

  [[nodiscard]] std::string name() const override { return "PlainPass"; }

 private:
  /// A node that has all its gradients. Of those, the one that was made last goes first.
  struct Ready {
    bool operator<(const Ready& other) const { return sequence < other.sequence; }

    std::uint64_t sequence;
    std::uint32_t index;
  };

  variable_list apply(variable_list&& given) override {
    locked([&] { notice_backward(graph_.nodes); });
    std::vector<variable_list> inputs(graph_.nodes.size());
    std::priority_queue<Ready> ready;
    const auto hand_on = [&](variable_list gradients, const edge_list& edges, size_t next) {
      for (size_t i = 0; i < edges.size(); ++i) {
        if (!edges[i].is_valid()) continue;
        const std::uint32_t target = graph_.targets[next++];
        const Node& node = *edges[i].function;
        inputs[target].resize(node.num_inputs());
        accumulate(inputs[target][edges[i].input_nr], std::move(gradients[i]));
        if (--graph_.counts[target].awaited == 0) ready.push({node.sequence_nr(), target});
      }
    };
    const bool keeps_graph = torch::autograd::get_current_graph_task_keep_graph();
    // Assigning to a root's `.data` may have changed it since its node was made.
    torch::autograd::validate_outputs(roots_, given, std::identity());
    hand_on(std::move(given), roots_, 0);
    while (!ready.empty()) {
      const std::uint32_t index = ready.top().index;
      ready.pop();
      Node& node = *graph_.nodes[index];
      hand_on(evaluate(node, std::move(inputs[index]), keeps_graph), node.next_edges(),
              graph_.counts[index].first_edge);
    }
    return {};
  }

  /// They keep the nodes alive.
  edge_list roots_;
  PassGraph graph_;
};

}  // namespace

bool take_over_pass(const TensorAddresses& roots, const TensorAddresses& stand_ins) {
  // These name each node, and so does an export.
  if (torch::autograd::AnomalyMode::is_enabled() || is_profiled() || !trace::is_live())
    return false;
  edge_list edges;
  for (const TensorAddress address : roots) {
    const at::Tensor root = tensor_at(address);
    if (!is_plain(root) || !root.grad_fn()) return false;
    edges.push_back(torch::autograd::impl::gradient_edge(root));
  }
  std::optional<PassGraph> graph = plain_graph_from(edges);
  if (!graph) return false;
  const auto node = make_node<PlainPass>(std::move(edges), std::move(*graph));
  for (const TensorAddress address : stand_ins)
    torch::autograd::set_history(tensor_at(address), node);
  return true;
}

}  // namespace wholeop::device
