#include "ops/call.h"

#include <algorithm>
#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "ir/byte_key.h"
#include "ops/body.h"

namespace wholeop::ops {
namespace {

void add_body(ir::ByteKey& key, const Body& body) {
  key.add(body.literals.size(), body.steps.size());
  for (const Body::Literal& literal : body.literals) {
    key.add(literal.type.dtype, literal.number.index());
    std::visit([&](auto number) { key.add(number); }, literal.number);
  }
  for (const Body::Step& step : body.steps) {
    key.add(step.call.get(), step.is_checked);
    key.add_range(step.operands);
  }
  key.add_range(body.results);
}

void add_attribute(ir::ByteKey& key, const ir::Attribute& attribute) {
  key.add(attribute.index());
  const auto add = [&]<typename T>(const T& value) {
    if constexpr (std::is_scalar_v<T>) {
      key.add(value);
    } else if constexpr (std::is_same_v<T, ir::DenseArray>) {
      key.add_range(value.values);
    } else {
      key.add_range(ir::to_string(attribute));
    }
  };
  std::visit(add, static_cast<const ir::Attribute::variant&>(attribute));
}

void add_call(ir::ByteKey& key, const Call& call) {
  key.add(call.entry, call.promoted, call.precision, call.has_optional_operands,
          call.operands.size());
  for (const Operand& operand : call.operands) {
    key.add(operand.type.dtype, operand.position.value_or(-1), operand.is_scalar);
    key.add_range(operand.name);
    key.add_range(operand.type.shape);
  }
  key.add(call.results.size());
  for (const Result& result : call.results) {
    key.add(result.index, result.type.dtype);
    key.add_range(result.type.shape);
  }
  add_attributes(key, call.attributes);
  key.add_range(call.original ? std::string_view(call.original->identity) : "");
  if (call.body) add_body(key, *call.body);
}

}  // namespace

std::optional<std::size_t> Call::find(std::string_view name) const {
  const auto found = std::ranges::find(operands, name, &Operand::name);
  if (found == operands.end()) return std::nullopt;
  return found - operands.begin();
}

std::size_t Call::index_of(std::string_view name) const {
  if (const auto index = find(name)) return *index;
  throw std::logic_error("there is no operand named " + ir::quote(name));
}

std::vector<ir::Type> Call::result_types() const {
  std::vector<ir::Type> types;
  types.reserve(results.size());
  for (const Result& result : results) types.push_back(result.type);
  return types;
}

std::vector<std::int64_t> Call::result_places() const {
  std::vector<std::int64_t> places;
  places.reserve(results.size());
  for (const Result& result : results) places.push_back(static_cast<std::int64_t>(result.index));
  return places;
}

void add_attributes(ir::ByteKey& key, const ir::Attributes& attributes) {
  key.add(attributes.size());
  for (const auto& [name, value] : attributes) {
    key.add_range(name);
    add_attribute(key, value);
  }
}

CallRef intern(Call call) {
  static std::mutex mutex;
  static auto& calls = *new std::unordered_map<std::string, std::weak_ptr<const Call>>;
  static std::size_t sweep_at = 0;

  ir::ByteKey key;
  add_call(key, call);
  const std::scoped_lock lock(mutex);
  if (calls.size() >= sweep_at) {
    std::erase_if(calls, [](const auto& entry) { return entry.second.expired(); });
    sweep_at = 2 * calls.size() + 1024;
  }
  std::weak_ptr<const Call>& slot = calls[key.str()];
  CallRef shared = slot.lock();
  if (!shared) slot = shared = std::make_shared<const Call>(std::move(call));
  return shared;
}

}  // namespace wholeop::ops
