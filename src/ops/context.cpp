#include "ops/context.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "ops/catalogue.h"

namespace wholeop::ops {
namespace {

Value fit(Value value, const ir::Type& type) {
  value = convert(value, type.dtype);
  if (value.elements() == type.elements()) return reshape(value, type.shape);
  return broadcast_to(value, type.shape);
}

}  // namespace

Context::Context(ir::Builder& builder, const Call& call, Values operands,
                 std::map<std::size_t, ir::Number> constants)
    : builder_(builder),
      call_(call),
      operands_(std::move(operands)),
      constants_(std::move(constants)) {}

Value Context::tensor(std::string_view name) {
  if (!call_.find(name)) {
    const ir::Attribute& scalar = attribute(name);
    if (const auto* parts = scalar.as_if<ir::List>()) {
      const Value number =
          ir::complex(real(constant(parts->at(0).number())), parts->at(1).number());
      return convert(number, widened(result().dtype));
    }
    const auto* whole = scalar.as_if<std::int64_t>();
    return whole != nullptr ? constant(*whole) : constant(scalar.number());
  }
  return convert(raw(name), widened(result().dtype));
}

Value Context::promoted(std::string_view name) { return convert(raw(name), call_.promoted); }

Value Context::raw(std::string_view name) {
  read_.emplace(name);
  return operands_[call_.index_of(name)];
}

std::map<std::int64_t, Value> Context::list(std::string_view name) {
  read_.emplace(name);
  std::map<std::int64_t, Value> values;
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Operand& operand = call_.operands[i];
    if (operand.name == name && operand.position) values[*operand.position] = operands_[i];
  }
  return values;
}

const Values& Context::all_operands() {
  for (const Operand& operand : call_.operands) read_.emplace(operand.name);
  for (const ir::NamedAttribute& named : call_.attributes) read_.emplace(named.name);
  return operands_;
}

std::optional<double> Context::fixed(std::string_view name) {
  const auto found = constants_.find(call_.index_of(name));
  if (found == constants_.end()) return std::nullopt;
  read_.emplace(name);
  return ir::number_as<double>(found->second);
}

bool Context::has(std::string_view name) const {
  return call_.find(name) || ir::find(call_.attributes, name) != nullptr;
}

bool Context::gives(std::string_view result_name) const {
  return std::ranges::any_of(call_.results, [&](const Result& result) {
    return call_.entry->traits.result_names.at(result.index) == result_name;
  });
}

const ir::Attribute& Context::attribute(std::string_view name) {
  read_.emplace(name);
  return ir::get(call_.attributes, name);
}

Dims Context::dims(std::string_view name, Value x) {
  Dims dims;
  if (has(name)) {
    const ir::Attribute& given = attribute(name);
    dims = given.as_if<ir::List>() != nullptr ? given.integers() : Dims{given.as<std::int64_t>()};
  }
  if (dims.empty() || x.rank() == 0) return ir::dims_between(0, x.rank());
  for (std::int64_t& dim : dims) dim = wrap_dim(dim, x.rank());
  std::ranges::sort(dims);
  return dims;
}

void Context::ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) read_.emplace(name);
}

Value Context::constant(const ir::Number& number, const Shape& shape) const {
  return ir::constant(builder_, {widened(result().dtype), shape}, number);
}

Values Context::lower() {
  builder_.precision = call_.precision;
  const Results all = call_.entry->body(*this);
  const auto require_read = [&](const std::string& name) {
    if (read_.contains(name)) return;
    throw std::logic_error(call_.entry->name + " neither reads nor ignores its argument " + name);
  };
  for (const Operand& operand : call_.operands) require_read(operand.name);
  for (const ir::NamedAttribute& named : call_.attributes) require_read(named.name);

  Values results;
  for (const Result& result : call_.results) {
    results.push_back(fit(all.at(result.index), result.type));
  }
  return results;
}

}  // namespace wholeop::ops
