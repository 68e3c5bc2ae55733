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
  return tensor.defined() && is_plain(tensor) && tensor.layout() == at::kStrided &&
         tensor.is_floating_point() && tensor.dtype() == param.dtype() &&
         tensor.sizes() == param.sizes();
}

bool is_usual(const at::Tensor& tensor, const at::Tensor& param) {
  return is_like(tensor, param) && !tensor.is_inference();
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

/// The fused op would read both before it writes either.
bool has_repeats(TensorAddresses addresses) {
  std::ranges::sort(addresses);
  return std::ranges::adjacent_find(addresses) != addresses.end();
}

class Update {
 public:
  explicit Update(const UpdateGroup& group)
      : group_(&group), params_(tensors_at(group.params)), counts_(tensors_at(group.counts)) {
    grads_.reserve(params_.size());
    for (const at::Tensor& param : params_) grads_.push_back(param.grad());
    for (size_t i = 0; i < group.states.size(); ++i) states_.at(i) = tensors_at(group.states[i]);
  }

  [[nodiscard]] bool is_possible() const {
    const auto fits = [&](const Tensors& list) {
      return list.empty() || std::ranges::equal(list, params_, is_usual);
    };
    return fits(params_) && fits(grads_) && std::ranges::all_of(states_, fits) &&
           !has_repeats(group_->params) &&
           std::ranges::all_of(group_->counts,
                               [](TensorAddress count) { return count_at(count).has_value(); });
  }

  void record() const {
    if (params_.empty()) return;
    for (const at::Tensor& count : counts_) ++*static_cast<float*>(count.mutable_data_ptr());
    const std::vector<double>& numbers = group_->numbers;
    const auto& [first, second, largest] = states_;
    if (group_->rule == UpdateGroup::Rule::Sgd) {
      at::_fused_sgd_(params_, grads_, first, numbers.at(1), numbers.at(2), numbers.at(0),
                      numbers.at(3), group_->nesterov, group_->maximize, /*is_first_step=*/false);
    } else {
      const auto adam = group_->rule == UpdateGroup::Rule::AdamW ? &at::_ops::_fused_adamw_::call
                                                                 : &at::_ops::_fused_adam_::call;
      adam(params_, grads_, first, second, largest, counts_, numbers.at(0), numbers.at(2),
           numbers.at(3), numbers.at(1), numbers.at(4), !largest.empty(), group_->maximize, {}, {});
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
  const auto is_fit = [](const at::Tensor& each) {
    return is_like(each, each) && each.numel() > 0;
  };
  const auto fits = [&](const TensorAddresses& list) {
    return std::ranges::equal(tensors_at(list), tensors, is_like);
  };
  return !tensors.empty() && std::ranges::all_of(tensors, is_fit) && !overlap(tensors) &&
         std::ranges::all_of(lists, fits);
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
