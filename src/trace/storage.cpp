#include "trace/storage.h"

#include <string>
#include <utility>

#include "ops/catalogue.h"
#include "trace/capture.h"
#include "trace/record.h"
#include "trace/tape.h"

namespace wholeop::trace {
namespace {

/// Includes every storage whose value is pending.
std::vector<std::weak_ptr<Storage>>& listed() {
  static auto& storages = *new std::vector<std::weak_ptr<Storage>>;
  return storages;
}

ops::Layout flat_cover(ir::DType dtype, std::int64_t bytes) {
  return ops::Layout::flat(dtype, (bytes + byte_width(dtype) - 1) / byte_width(dtype));
}

}  // namespace

Storage::Storage(std::int64_t bytes) : bytes_(bytes) { adopt(); }

void Storage::adopt() {
  if (const Capture* capture = Capture::current()) scope_ = capture->id();
}

void Storage::require_in_scope() const {
  if (const Capture* capture = Capture::current()) capture->require_own(scope_);
}

ValueRef Storage::read(const ops::Layout& layout) {
  check_holds(layout);
  if (!value_ || layout.type.elements() == 0) return zeros(layout.type);
  require_in_scope();
  if (const Tape* tape = Tape::current()) tape->require_readable(*this);
  if (layout.matches(layout_)) return value_;
  if (const auto last = views_.find(layout.offset); last != views_.end()) {
    if (ValueRef view = last->second.value.lock(); view && layout.matches(last->second.layout))
      return view;
  }

  static const ops::Entry& entry = ops::entry("read_view");
  ValueRef view = record_view(
      {.entry = &entry, .operands = {{"base", value_->type}}, .results = {{0, layout.type}}},
      {value_}, layout);
  if (views_.size() >= sweep_views_at_) {
    std::erase_if(views_, [](const auto& each) { return each.second.value.expired(); });
    sweep_views_at_ = 2 * views_.size() + 64;
  }
  views_[layout.offset] = {layout, view};
  return view;
}

void Storage::write(const ops::Layout& layout, ValueRef value) {
  check_holds(layout);
  if (layout.type.elements() == 0) return;
  require_in_scope();
  if (const Tape* tape = Tape::current()) tape->require_writable(birth_);
  if (layout.covers(bytes_)) {
    replace(layout, std::move(value));
    return;
  }
  if (!value_) {
    ops::Layout whole = flat_cover(layout.type.dtype, bytes_);
    ValueRef blank = zeros(whole.type);
    replace(std::move(whole), std::move(blank));
  }
  if (layout.type.dtype == ir::DType::Bool && layout_.type.dtype != ir::DType::Bool) {
    // Reading the other bytes as bools would turn them all into 0 or 1.
    ops::Layout as_bytes = layout;
    as_bytes.type.dtype = ir::DType::U8;
    write(as_bytes, convert(std::move(value), as_bytes.type));
    return;
  }

  ops::Layout whole = layout.type.dtype == layout_.type.dtype
                          ? layout_
                          : flat_cover(layout.type.dtype, layout_.bytes_needed());
  static const ops::Entry& entry = ops::entry("write_view");
  ops::Call call{.entry = &entry,
                 .operands = {{"base", value_->type}, {"update", value->type}},
                 .results = {{0, whole.type}}};
  replace(std::move(whole), record_view(std::move(call), {value_, std::move(value)}, layout));
}

void Storage::shard(const ops::Layout& layout, ir::ShardingRef sharding) {
  // A body has no shardings, and a write would count as changing an operand.
  if (layout.type.elements() == 0 || Capture::current() != nullptr) return;
  ValueRef value = read(layout);
  if (value->error) throw Error(*value->error);
  if (const Tape* tape = Tape::current(); tape != nullptr && (value->node || tape->has(value))) {
    // Nor must an argument of the step count as changed.
    value->sharding = sharding;
    if (value == value_) return;
  }
  value = sharded(std::move(value), sharding);
  if (layout.covers(bytes_)) {
    store(layout, std::move(value));
  } else {
    write(layout, std::move(value));
  }
}

std::vector<ValueRef> Storage::pending_values() {
  forget_settled();
  std::vector<ValueRef> values;
  for (const auto& weak : listed()) {
    const auto storage = weak.lock();
    if (storage && storage->value_->node->shelved_by.expired()) values.push_back(storage->value_);
  }
  return values;
}

void Storage::check_holds(const ops::Layout& layout) const {
  if (layout.bytes_needed() <= bytes_) return;
  throw Error("a tensor needs " + std::to_string(layout.bytes_needed()) +
              " bytes, but its storage has " + std::to_string(bytes_));
}

void Storage::replace(ops::Layout layout, ValueRef value) {
  if (value_ && value_->sharding != nullptr && layout.matches(layout_) &&
      Capture::current() == nullptr)
    value = sharded(std::move(value), value_->sharding);
  store(std::move(layout), std::move(value));
}

void Storage::store(ops::Layout layout, ValueRef value) {
  value->was_stored = true;
  if (value_ && value_->buffer) last_buffer_ = value_->id;
  layout_ = std::move(layout);
  value_ = std::move(value);
  views_.clear();
  if (value_->node && last_buffer_ != 0) value_->replaces = last_buffer_;
  list();
}

void Storage::list() {
  if (is_private) return;
  if (Capture* const capture = Capture::current()) {
    capture->note(weak_from_this());
    return;
  }
  if (!value_->node || is_listed_) return;

  static size_t sweep_at = 0;
  if (listed().size() >= sweep_at) {
    forget_settled();
    sweep_at = 2 * listed().size() + 4096;
  }
  is_listed_ = true;
  listed().push_back(weak_from_this());
}

ValueRef Storage::record_view(ops::Call call, std::vector<ValueRef> operands,
                              const ops::Layout& view) const {
  call.attributes = {{"base_strides", ir::dense_array(layout_.strides)},
                     {"strides", ir::dense_array(view.strides)}};
  // As a scalar the offset can become an argument, so a loop over slices keeps its program.
  if (view.offset > 0 || view.bytes_needed() < layout_.bytes_needed()) {
    call.operands.push_back({.name = "offset", .type = {ir::DType::I64, {}}, .is_scalar = true});
    operands.push_back(whole_number(view.offset));
  }
  return record(ops::intern(std::move(call)), std::move(operands)).front();
}

void Storage::forget_settled() {
  std::erase_if(listed(), [](const std::weak_ptr<Storage>& weak) {
    const auto storage = weak.lock();
    if (storage) storage->is_listed_ = storage->value_->node != nullptr;
    return !storage || !storage->is_listed_;
  });
}

}  // namespace wholeop::trace
