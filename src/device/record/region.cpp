#include "device/record/region.h"

#include <algorithm>

#include "device/backend/generator.h"
#include "device/backend/tensor.h"
#include "device/record/pacing.h"
#include "trace/checks.h"
#include "trace/record.h"

namespace wholeop::device {

Region::Region(const std::string& name, int version)
    : name_(name), version_(version), capture_(name) {}

void Region::enter(const TensorAddresses& twins) {
  is_backward_ = capture_.seeding.has_value();
  std::vector<trace::ValueRef>& stand_ins = is_backward_ ? gradients_ : inputs_;
  stand_ins.clear();
  for (const TensorAddress address : twins) {
    const at::Tensor twin = tensor_at(address);
    admit(&twin);
    stand_ins.push_back(std::make_shared<trace::Value>(type_of(twin)));
    stand_ins.back()->range = read(twin)->range;
    if (!is_backward_) input_layouts_.push_back(layout_of(twin));
  }
  if (!is_backward_) capture_.seeding = {random_state().seed, random_state().offset};

  capture_.enter();
  for (size_t i = 0; i < twins.size(); ++i) {
    const at::Tensor twin = tensor_at(twins[i]);
    storage_of(twin.storage()).adopt();
    write(twin, stand_ins[i]);
  }
}

std::optional<size_t> Region::find_changed(const TensorAddresses& twins) const {
  for (size_t i = 0; i < twins.size(); ++i) {
    const at::Tensor twin = tensor_at(twins[i]);
    if (!layout_of(twin).matches(input_layouts_[i]) ||
        (twin.numel() > 0 && storage_of(twin.storage()).value() != inputs_[i]))
      return i;
  }
  return std::nullopt;
}

void Region::seal(const TensorAddresses& results) {
  const std::vector<trace::ValueRef> values = read_all(results);
  body_ = capture_.finish(stand_ins(), values);
}

void Region::leave() { capture_.leave(); }

void Region::record(const TensorAddresses& operands,
                    const std::vector<std::pair<size_t, TensorAddress>>& targets,
                    ir::Attributes attributes) {
  ops::Call call{.entry = &ops::user_entry(is_backward_ ? name_ + "_backward" : name_, version_),
                 .attributes = std::move(attributes),
                 .body = std::move(body_)};
  call.has_value_checks = std::ranges::any_of(call.body->steps, &ops::Body::Step::is_checked);

  std::vector<at::Tensor> tensors(operands.size());
  std::ranges::transform(operands, tensors.begin(), tensor_at);
  std::vector<const at::Tensor*> pointers(tensors.size());
  std::ranges::transform(tensors, pointers.begin(), [](const at::Tensor& each) { return &each; });
  before_op(*call.entry, pointers);

  std::vector<trace::ValueRef> values = values_of(operands);
  for (const trace::ValueRef& value : values) call.operands.push_back({"operand", value->type});
  for (const auto& [place, target] : targets)
    call.results.push_back({place, type_of(tensor_at(target))});
  const auto results = trace::record_checked(ops::intern(std::move(call)), [&] { return values; });
  for (size_t i = 0; i < results.size(); ++i) write(tensor_at(targets[i].second), results[i]);
}

void Region::release(const TensorAddresses& operands) {
  if (operands.size() == inputs_.size()) gradients_.clear();
  capture_.release(stand_ins(), values_of(operands));
}

std::vector<trace::ValueRef> Region::stand_ins() const {
  std::vector<trace::ValueRef> all = gradients_;
  all.insert(all.end(), inputs_.begin(), inputs_.end());
  if (const auto& seeding = capture_.seeding; seeding && seeding->operands[0])
    all.insert(all.end(), seeding->operands.begin(), seeding->operands.end());
  return all;
}

std::vector<trace::ValueRef> Region::values_of(const TensorAddresses& operands) {
  std::vector<trace::ValueRef> values = read_all(operands);
  if (const auto& seeding = capture_.seeding; seeding && seeding->operands[0]) {
    if (!random_state_[0])
      random_state_ = random_operands({seeding->seed, seeding->offset}, /*is_mask=*/true);
    values.insert(values.end(), random_state_.begin(), random_state_.end());
  }
  return values;
}

void make_private(TensorAddress tensor) {
  storage_of(tensor_at(tensor).storage()).is_private = true;
}

}  // namespace wholeop::device
