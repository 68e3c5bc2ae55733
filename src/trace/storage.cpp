#include "trace/storage.h"

#include <algorithm>
#include <string>
#include <utility>

#include "ops/catalogue.h"
#include "trace/lane.h"
#include "trace/recent.h"
#include "trace/record.h"
#include "trace/sink.h"

namespace wholeop::trace {
namespace {

Layout flat_cover(ir::DType dtype, std::int64_t bytes) {
  return Layout::flat(dtype, (bytes + byte_width(dtype) - 1) / byte_width(dtype));
}

/// `result` follows from the rest.
const ops::CallRef& view_call(const Layout& base, const Layout& view, bool has_offset, bool writes,
                              const ir::Type& result) {
  static auto& recent = *new Recent<ops::CallRef, 11>;
  return recent.get(base, view, size_t{has_offset} + 2 * size_t{writes}, [&] {
    ops::Call call{.entry = &ops::entry(writes ? "write_view" : "read_view"),
                   .operands = {{"base", base.type()}},
                   .attributes = {{"base_strides", ir::dense_array(base.strides())},
                                  {"strides", ir::dense_array(view.strides())}},
                   .results = {{0, result}}};
    if (writes) call.operands.push_back({"update", view.type()});
    if (has_offset)
      call.operands.push_back({.name = "offset", .type = {ir::DType::I64, {}}, .is_scalar = true});
    return ops::intern(std::move(call));
  });
}

}  // namespace

Storage::Storage(std::int64_t bytes) : bytes_(bytes) { adopt(); }

void Storage::adopt() {
  if (Sink* const sink = Sink::current()) sink->note_new(*this);
}

ValueRef Storage::read(const Layout& layout) {
  check_holds(layout);
  if (!value_ || layout.elements() == 0) return zeros(layout.type());
  if (const Sink* sink = Sink::current()) sink->require_readable(*this);
  if (layout.matches(layout_)) return value_;
  View& last = last_view_at(layout.offset());
  if (ValueRef view = last.value.lock(); view && layout.matches(last.layout)) return view;
  ValueRef view = record_view(layout, nullptr, layout.type());
  last = {layout, view};
  return view;
}

Storage::View& Storage::last_view_at(std::int64_t offset) {
  if (offset == 0) return first_view_;
  if (views_.size() >= sweep_views_at_) {
    std::erase_if(views_, [](const auto& each) { return each.second.value.expired(); });
    sweep_views_at_ = 2 * views_.size() + 64;
  }
  return views_[offset];
}

void Storage::forget_views() {
  first_view_.value.reset();
  views_.clear();
}

void Storage::write(const Layout& layout, ValueRef value) {
  check_holds(layout);
  if (layout.elements() == 0) return;
  if (const Sink* sink = Sink::current()) sink->require_writable(*this);
  const bool is_load = would_load(*value, layout.covers(bytes_));
  if (layout.covers(bytes_)) {
    replace(layout, std::move(value), is_load);
    return;
  }
  if (!value_) {
    Layout whole = flat_cover(layout.type().dtype, bytes_);
    ValueRef blank = zeros(whole.type());
    replace(std::move(whole), std::move(blank), /*is_load=*/false);
  }
  if (layout.type().dtype == ir::DType::Bool && layout_.type().dtype != ir::DType::Bool) {
    // Reading the other bytes as bools would turn them all into 0 or 1.
    const Layout as_bytes(ir::DType::U8, layout.type().shape, layout.strides(), layout.offset());
    write(as_bytes, convert(std::move(value), as_bytes.type()));
    return;
  }

  Layout whole = layout.type().dtype == layout_.type().dtype
                     ? layout_
                     : flat_cover(layout.type().dtype, layout_.bytes_needed());
  ValueRef written = record_view(layout, std::move(value), whole.type());
  replace(std::move(whole), std::move(written), is_load);
}

void Storage::shard(const Layout& layout, ir::ShardingRef sharding) {
  // A body has no shardings, and a write would count as changing an operand.
  if (layout.elements() == 0 || !has_values()) return;
  ValueRef value = read(layout);
  if (value->error) throw Error(*value->error);
  if (const Sink* sink = Sink::current();
      sink != nullptr && (value->node || sink->is_input(value))) {
    // Nor must an argument of the step count as changed.
    value->sharding = sharding;
    if (value == value_) return;
  }
  value = sharded(std::move(value), sharding);
  if (layout.covers(bytes_)) {
    const bool is_load = would_load(*value, /*is_whole=*/true);
    store(layout, std::move(value), is_load);
  } else {
    write(layout, std::move(value));
  }
}

void Storage::check_holds(const Layout& layout) const {
  if (layout.bytes_needed() <= bytes_) return;
  throw Error("a tensor needs " + std::to_string(layout.bytes_needed()) +
              " bytes, but its storage has " + std::to_string(bytes_));
}

void Storage::replace(Layout layout, ValueRef value, bool is_load) {
  if (value_ && value_->sharding != nullptr && layout.matches(layout_) && has_values())
    value = sharded(std::move(value), value_->sharding);
  store(std::move(layout), std::move(value), is_load);
}

void Storage::store(Layout layout, ValueRef value, bool is_load) {
  if (value_ && !value_->error && value->error) throw Error(*value->error);
  Time now = take_id();
  if (value_ && value_->buffer) last_buffer_ = value_->id;
  if (is_load) {
    history_.clear();
    if (const auto& checks = lane().checks; !checks.empty()) now = *checks.front().savepoint - 1;
  } else if (value_) {
    keep_version(*value, now);
  }
  if (value->home == 0) value->home = birth_;
  layout_ = std::move(layout);
  value_ = std::move(value);
  written_at_ = now;
  forget_views();
  if (value_->node && last_buffer_ != 0) value_->replaces = last_buffer_;
  list();
}

bool Storage::would_load(const Value& next, bool is_whole) const {
  if (!value_ || !is_live()) return false;
  const Lane& own = lane();
  if (!own.steps.empty()) return false;
  if (is_whole && !next.node && next.home == 0) return true;  // It comes from the host.
  return (is_weight || next.home == birth_) && own.predates_checks(next) &&
         (is_whole || !value_->node || !value_->node->needs_check);
}

void Storage::keep_version(const Value& next, Time now) {
  if (is_private || is_irreversible || !is_live()) return;
  Lane& own = lane();
  if ((!next.node || is_constant(next)) && !own.journal.has_savepoints()) {
    history_.clear();
    return;
  }
  const bool is_dead = value_->node && value_.use_count() == 1;
  if (is_dead && !own.journal.has_savepoint_since(written_at_)) return;
  history_.push_back({value_, std::move(layout_), written_at_, now});
}

const Storage::Version* Storage::version_at(Time time) const {
  const auto later = std::ranges::lower_bound(history_, time, {}, &Version::written_at);
  return later == history_.begin() ? nullptr : &*std::prev(later);
}

std::span<const Storage::Version> Storage::versions_before(
    const std::function<bool(const Value&)>& test) const {
  if (history_.empty() || test(*value_)) return history_;
  size_t count = history_.size() - 1;
  while (count > 0 && !test(*history_[count].value)) --count;
  return std::span(history_).first(count);
}

void Storage::go_back_to(const Version& version) {
  value_ = version.value;
  layout_ = version.layout;
  written_at_ = version.written_at;
  forget_views();
  history_.erase(history_.begin() + (&version - history_.data()), history_.end());
}

void Storage::list() {
  if (is_private) return;
  if (Sink* const sink = Sink::current(); sink != nullptr && sink->note_written(*this)) return;
  if (value_->node || !history_.empty()) lane().journal.list(*this);
}

ValueRef Storage::record_view(const Layout& view, ValueRef update, const ir::Type& result) const {
  // As a scalar the offset can become an argument, so a loop over slices keeps its program.
  const bool has_offset = view.offset() > 0 || view.bytes_needed() < layout_.bytes_needed();
  const ops::CallRef call = view_call(layout_, view, has_offset, update != nullptr, result);
  std::vector<ValueRef> operands;
  operands.reserve(call->operands.size());
  operands.push_back(value_);
  if (update) operands.push_back(std::move(update));
  if (has_offset) operands.push_back(whole_number(view.offset()));
  return std::move(record(call, std::move(operands)).front());
}

}  // namespace wholeop::trace
