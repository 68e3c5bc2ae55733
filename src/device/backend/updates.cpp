#include "device/backend/updates.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "device/backend/tensor.h"
#include "device/record/arguments.h"

namespace wholeop::device {
namespace {

using Tensors = std::vector<at::Tensor>;

Tensors tensors_at(const TensorAddresses& addresses) {
  Tensors tensors(addresses.size());
  std::ranges::transform(addresses, tensors.begin(), tensor_at);
  return tensors;
}

bool is_like(const at::Tensor& tensor, const at::Tensor& param) {
  return tensor.defined() && is_plain(tensor) && !tensor.is_inference() &&
         tensor.layout() == at::kStrided && tensor.is_floating_point() &&
         tensor.dtype() == param.dtype() && tensor.sizes() == param.sizes();
}

/// Whether any two may share an element, which PyTorch would then update twice.
bool overlap(const Tensors& tensors) {
  using Place = std::pair<std::uintptr_t, std::int64_t>;
  std::vector<std::pair<Place, Place>> spans;
  for (const at::Tensor& each : tensors) {
    const auto storage = reinterpret_cast<std::uintptr_t>(each.storage().unsafeGetStorageImpl());
    const size_t end = at::detail::computeStorageNbytes(each.sizes(), each.strides(),
                                                        each.itemsize(), each.storage_offset());
    spans.push_back({{storage, each.storage_offset() * each.element_size()}, {storage, end}});
  }
  std::ranges::sort(spans);
  return std::ranges::adjacent_find(
             spans, [](const auto& a, const auto& b) { return a.second > b.first; }) != spans.end();
}

bool fits(const Tensors& list, const Tensors& params) {
  return list.empty() || std::ranges::equal(list, params, is_like);
}

bool can_update_at_once(const Tensors& params) { return fits(params, params) && !overlap(params); }

class Update {
 public:
  explicit Update(const UpdateGroup& group)
      : group_(&group), params_(tensors_at(group.params)), counts_(tensors_at(group.counts)) {
    grads_.reserve(params_.size());
    for (const at::Tensor& param : params_) grads_.push_back(param.grad());
    for (size_t i = 0; i < group.states.size(); ++i) states_.at(i) = tensors_at(group.states[i]);
  }

  [[nodiscard]] bool is_possible() const {
    return can_update_at_once(params_) && fits(grads_, params_) &&
           std::ranges::all_of(states_, [&](const Tensors& list) { return fits(list, params_); }) &&
           std::ranges::all_of(group_->counts,
                               [](TensorAddress count) { return count_at(count).has_value(); });
  }

  void record() const {
    if (params_.empty()) return;
    for (const at::Tensor& count : counts_) ++*static_cast<float*>(count.mutable_data_ptr());
    const UpdateGroup& group = *group_;
    const auto& [first, second, largest] = states_;
    if (group.rule == UpdateGroup::Rule::Sgd) {
      at::_fused_sgd_(params_, grads_, first, group.weight_decay, group.momentum, group.lr,
                      group.dampening, group.nesterov, group.maximize, /*is_first_step=*/false);
    } else {
      const auto adam = group.rule == UpdateGroup::Rule::AdamW ? &at::_ops::_fused_adamw_::call
                                                               : &at::_ops::_fused_adam_::call;
      adam(params_, grads_, first, second, largest, counts_, group.lr, group.beta1, group.beta2,
           group.weight_decay, group.eps, !largest.empty(), group.maximize, {}, {});
    }
    for (const Tensors* written : {&params_, &counts_, &first, &second, &largest}) {
      for (const at::Tensor& each : *written) each.unsafeGetTensorImpl()->bump_version();
    }
  }

 private:
  const UpdateGroup* group_;
  Tensors params_;
  Tensors counts_;
  Tensors grads_;
  std::array<Tensors, 3> states_;
};

}  // namespace

bool update_all(const std::vector<UpdateGroup>& groups) {
  const std::vector<Update> updates(groups.begin(), groups.end());
  if (!std::ranges::all_of(updates, &Update::is_possible)) return false;
  const at::NoGradGuard untracked;
  const at::AutoDispatchBelowADInplaceOrView below;
  std::ranges::for_each(updates, &Update::record);
  return true;
}

bool are_alike(const TensorAddresses& params, const std::vector<TensorAddresses>& lists) {
  const Tensors tensors = tensors_at(params);
  return !tensors.empty() && can_update_at_once(tensors) &&
         std::ranges::all_of(lists,
                             [&](const auto& list) { return fits(tensors_at(list), tensors); });
}

std::optional<double> count_at(TensorAddress tensor) {
  const at::Tensor count = tensor_at(tensor);
  if (!is_host_scalar(count) || !is_stored(count) || count.scalar_type() != at::kFloat ||
      count.is_inference())
    return std::nullopt;
  return *static_cast<const float*>(count.const_data_ptr());
}

bool is_on_host(TensorAddress tensor) { return tensor_at(tensor).is_cpu(); }

}  // namespace wholeop::device
