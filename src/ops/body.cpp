#include "ops/body.h"

#include <mutex>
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
    if (!is_float(literal.type.dtype)) {
      ranges.back().emplace().add(ir::number_as<std::int64_t>(literal.number));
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

Values Body::emit(ir::Builder& builder, Values operands, const Visit& visit) const {
  const size_t first_literal = operands.size();
  Values values = std::move(operands);
  for (const Literal& literal : literals) {
    values.push_back(constant(builder, literal.type, literal.number));
  }
  for (const Step& step : steps) {
    Values given;
    Constants constants;
    for (const size_t value : step.operands) {
      if (value >= first_literal && value - first_literal < literals.size()) {
        constants[given.size()] = literals[value - first_literal].number;
      }
      given.push_back(values[value]);
    }
    Values found = visit ? visit(step, given, constants) : Values();
    if (found.empty()) found = Context(builder, *step.call, given, std::move(constants)).lower();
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

const Entry& user_entry(const std::string& name, int version) {
  static std::mutex mutex;
  static auto& entries = *new std::map<std::pair<std::string, int>, Entry>;
  const std::scoped_lock lock(mutex);
  Entry& entry = entries.try_emplace({name, version}, recorded_entry(name, {})).first->second;
  entry.version = version;
  return entry;
}

}  // namespace wholeop::ops
