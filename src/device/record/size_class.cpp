#include "device/record/size_class.h"

#include <algorithm>
#include <mutex>
#include <ranges>
#include <unordered_map>

#include "device/record/signature.h"
#include "ir/byte_key.h"
#include "ops/layout.h"

namespace wholeop::device {

struct SizeClass::First {
  Ranks ranks;
  Results results;
};

namespace {

struct Known {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<const SizeClass::First>> classes;
};

Known& known() {
  static auto& instance = *new Known;
  return instance;
}

/// The result with other sizes, and its dimensions in the same order in memory.
std::optional<Plan::Result> resized(const Plan::Result& old, const Ranks& before,
                                    const Ranks& now) {
  Plan::Result result = old;
  if (old.sizes == ir::Shape{0}) return result;
  for (std::int64_t& size : result.sizes) {
    if (size == 0 || !before.has(size)) return std::nullopt;
    size = now.size_at(before.of(size));
  }
  // The strides that a dense tensor can have, with the old sizes and with the new.
  ir::Dims old_strides{1};
  ir::Dims new_strides{1};
  const ir::Dims order = ops::memory_order(old.strides);
  for (const std::int64_t dim : std::views::reverse(order)) {
    if (old.sizes[dim] == 1) continue;
    if (old.strides[dim] != old_strides.back()) return std::nullopt;
    old_strides.push_back(old_strides.back() * old.sizes[dim]);
    new_strides.push_back(new_strides.back() * result.sizes[dim]);
  }
  for (std::int64_t& stride : result.strides) {
    const auto found = std::ranges::find(old_strides, stride);
    if (found == old_strides.end()) return std::nullopt;
    stride = new_strides[found - old_strides.begin()];
  }
  return result;
}

}  // namespace

SizeClass::SizeClass(const Binding& binding, Arguments arguments)
    : binding_(binding), ranks_(binding.op.schema(), arguments) {
  ir::ByteKey key;
  add_signature(key, binding, arguments, &ranks_);
  key.add(&binding);
  key_ = key.str();
  const std::scoped_lock lock(known().mutex);
  if (const auto found = known().classes.find(key_); found != known().classes.end())
    first_ = found->second;
}

std::optional<SizeClass::Results> SizeClass::results() const {
  if (!first_ || !binding_.keeps_sizes()) return std::nullopt;
  Results results = first_->results;
  for (std::optional<Plan::Result>& result : results) {
    if (!result) continue;
    result = resized(*result, first_->ranks, ranks_);
    if (!result) return std::nullopt;
  }
  return results;
}

void SizeClass::remember(const Results& results) const {
  constexpr size_t kMostClasses = 16384;
  const std::scoped_lock lock(known().mutex);
  if (known().classes.size() >= kMostClasses) known().classes.clear();
  known().classes.emplace(key_, std::make_shared<const First>(ranks_, results));
}

}  // namespace wholeop::device
