// Makes an autograd node. Earlier releases of PyTorch hold those by another kind of pointer.
#pragma once

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>

#include <memory>
#include <type_traits>
#include <utility>

#include "device/autograd/saved_tensor_hooks.h"

namespace wholeop::device {

template <typename Node, typename... Arguments>
auto make_node(Arguments&&... arguments) {
  const auto notice = c10::make_scope_exit(&notice_saved_tensor_hooks);
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(std::forward<Arguments>(arguments)...);
  } else {
    return std::shared_ptr<Node>(new Node(std::forward<Arguments>(arguments)...),
                                 [](Node* node) { deleteNode(node); });
  }
}

}  // namespace wholeop::device
