#include "ops/body.h"

#include <utility>

namespace wholeop::ops {
namespace {

Results replay(Context& op) {
  const Call& call = op.call();
  const Values values = call.body->emit(op.builder(), op.all_operands());
  Values by_index(call.results.back().index + 1);
  for (size_t i = 0; i < values.size(); ++i) by_index[call.results[i].index] = values[i];
  return by_index;
}

std::optional<IndexRange> replayed_range(const Call& call, const IndexRanges& operands) {
  IndexRanges ranges = operands;
  for (const Body::Literal& literal : call.body->literals) {
    ranges.emplace_back();
    if (literal.number && !is_float(literal.type.dtype)) {
      ranges.back().emplace().add(ir::number_as<std::int64_t>(*literal.number));
    }
  }
  for (const Body::Step& step : call.body->steps) {
    IndexRanges given;
    for (const size_t value : step.operands) given.push_back(ranges[value]);
    ranges.resize(ranges.size() + step.call->results.size());
    ranges.back() = range_of_last_result(*step.call, std::move(given));
  }
  return ranges[call.body->results.back()];
}

}  // namespace

Values Body::emit(ir::Builder& builder, Values operands,
                  const std::function<void(const Step&, const Values&)>& visit) const {
  const size_t first_literal = operands.size();
  Values values = std::move(operands);
  for (const Literal& literal : literals) {
    values.push_back(literal.number ? constant(builder, literal.type, *literal.number)
                                    : dense_constant(builder, literal.type, literal.bytes));
  }
  for (const Step& step : steps) {
    Values given;
    std::map<size_t, ir::Number> constants;
    for (const size_t value : step.operands) {
      if (value >= first_literal && value - first_literal < literals.size()) {
        const std::optional<ir::Number>& number = literals[value - first_literal].number;
        if (number) constants[given.size()] = *number;
      }
      given.push_back(values[value]);
    }
    if (visit) visit(step, given);
    const Values found = Context(builder, *step.call, given, std::move(constants)).lower();
    values.insert(values.end(), found.begin(), found.end());
  }
  Values picked;
  picked.reserve(results.size());
  for (const size_t value : results) picked.push_back(values[value]);
  return picked;
}

Entry recorded_entry(std::string name, std::vector<std::string> aten) {
  return {std::move(name),
          1,
          {.aten = std::move(aten), .complex = true, .range = replayed_range},
          &replay};
}

bool is_recorded(const Entry& entry) { return entry.body == &replay; }

}  // namespace wholeop::ops
