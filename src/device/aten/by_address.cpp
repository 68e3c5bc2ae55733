#include "device/aten/by_address.h"

#include <algorithm>

#include "device/backend/tensor.h"
#include "device/raising/masks.h"

namespace wholeop::device {

void record_by_address(const std::string& entry,
                       const std::vector<std::pair<std::string, TensorAddress>>& operands,
                       ir::Attributes attributes,
                       const std::vector<std::optional<TensorAddress>>& results) {
  OwnCall call{.entry = entry.c_str(), .attributes = std::move(attributes), .takes_numbers = true};
  for (const auto& [name, address] : operands)
    call.operands.emplace_back(name.c_str(), tensor_at(address));
  for (const std::optional<TensorAddress>& address : results)
    call.results.push_back(address ? tensor_at(*address) : at::Tensor());
  entry.starts_with("scaled_dot_product_attention")
      ? raising::record_attention(std::move(call), /*is_always=*/true)
      : record_own(call);
}

bool are_plain(const std::vector<TensorAddress>& tensors) {
  return std::ranges::all_of(tensors, [](TensorAddress each) { return is_plain(tensor_at(each)); });
}

}  // namespace wholeop::device
