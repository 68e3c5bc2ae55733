#include "device/autograd/observers.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <string_view>
#include <typeinfo>
#include <unordered_set>
#include <vector>

#include "device/backend/tensor.h"

namespace wholeop::device {

using torch::autograd::Node;

bool has_hooks(Node& node) {
  return !node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() ||
         !node.pre_hooks().empty() || !node.post_hooks().empty();
}

// This module does not link the library that has the class.
bool is_in_python(const Node& node) {
  return std::string_view(typeid(node).name()).ends_with("PyNodeE");
}

bool is_observed(Node& node) {
  if (has_hooks(node)) return true;
  const auto* const asked = torch::autograd::get_current_graph_task_exec_info();
  if (asked == nullptr) return false;
  const auto found = asked->find(&node);
  return found != asked->end() && found->second.captures_ != nullptr;
}

bool is_any_observed(TensorAddress tensor, std::uint64_t first) {
  std::unordered_set<const Node*> seen;
  for (std::vector<Node*> pending{tensor_at(tensor).grad_fn().get()}; !pending.empty();) {
    Node* const node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->sequence_nr() < first || !seen.insert(node).second) continue;
    if (is_observed(*node)) return true;
    for (const auto& edge : node->next_edges()) pending.push_back(edge.function.get());
  }
  return false;
}

}  // namespace wholeop::device
