// Adam's and SGD's usual step, without PyTorch's Python. For a small model that takes longer than
// the update does.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "device/backend/addresses.h"

namespace wholeop::device {

/// One of an optimizer's groups, without the parameters that have no gradient.
struct UpdateGroup {
  enum class Rule : std::uint8_t { Adam, AdamW, Sgd };

  Rule rule = Rule::Adam;
  TensorAddresses params;
  /// A list for each kind of state that it keeps on the device, in the fused op's order.
  std::vector<TensorAddresses> states;
  /// Adam's, on the host.
  TensorAddresses counts;
  double lr = 0;
  double weight_decay = 0;
  bool maximize = false;
  // Adam's.
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  // SGD's.
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
};

/// Gives false, having done nothing, unless all tensors are plain and fit their parameter.
bool update_all(const std::vector<UpdateGroup>& groups);

/// Whether the parameters are plain floats that share no element, and each list is empty or has a
/// plain tensor of each one's type.
bool are_alike(const TensorAddresses& params, const std::vector<TensorAddresses>& lists);

/// The value of a single float32 on the host, as counts of steps are. It needs no Lock.
std::optional<double> count_at(TensorAddress tensor);
bool is_on_host(TensorAddress tensor);

}  // namespace wholeop::device
