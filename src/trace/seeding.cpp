#include "trace/seeding.h"

#include <utility>

#include "ops/catalogue.h"
#include "trace/record.h"

namespace wholeop::trace {
namespace {

ValueRef plus(ValueRef value, std::int64_t amount) {
  const ir::Type type = value->type;
  const ops::CallRef call =
      ops::intern({.entry = &ops::entry("add"),
                   .operands = {{.name = "self", .type = type},
                                {.name = "other", .type = type, .is_scalar = true},
                                {.name = "alpha", .type = type, .is_scalar = true}},
                   .results = {{0, type}}});
  return record(call, {std::move(value), whole_number(amount), whole_number(1)}).front();
}

}  // namespace

std::array<ValueRef, 2> Seeding::draw(std::uint64_t given_seed, std::uint64_t given_offset) {
  if (given_seed != seed) {
    // The recorded code set the seed itself.
    return {whole_number(static_cast<std::int64_t>(given_seed)),
            whole_number(static_cast<std::int64_t>(given_offset))};
  }
  for (ValueRef& operand : operands) {
    if (!operand) operand = std::make_shared<Value>(ir::Type{ir::DType::I64, {}});
  }
  const auto later = static_cast<std::int64_t>(given_offset - offset);
  return {operands[0], later == 0 ? operands[1] : plus(operands[1], later)};
}

}  // namespace wholeop::trace
