#include "ir/control.h"

#include <stdexcept>
#include <utility>

namespace wholeop::ir {

Values loop(const Values& state, const std::function<Value(const Values&)>& condition,
            const std::function<Values(const Values&)>& body) {
  Builder& builder = *state.at(0).builder;
  const std::vector<Type> types = types_of(state);
  Block test =
      builder.region(types, [&](Builder&, const Values& now) { return Values{condition(now)}; });
  Block step = builder.region(types, [&](Builder&, const Values& now) {
    Values next = body(now);
    if (types_of(next) != types) throw std::logic_error("a loop changes the types of its state");
    return next;
  });
  return builder.emit_many("while", state, types, {}, {std::move(test), std::move(step)});
}

Values repeat(std::int64_t count, const Values& state,
              const std::function<Values(Value i, const Values&)>& body) {
  if (count <= 0) return state;
  Values counted = state;
  counted.push_back(constant(*state.at(0).builder, {DType::I64, {}}, false));
  Values last = loop(
      counted, [&](const Values& now) { return now.back() < scalar_like(now.back(), count); },
      [&](const Values& now) {
        Values next = body(now.back(), {now.begin(), now.end() - 1});
        next.push_back(now.back() + 1);
        return next;
      });
  last.pop_back();
  return last;
}

Values sort(const Values& operands, std::int64_t dim,
            const std::function<Value(const Values& a, const Values& b)>& before) {
  Builder& builder = *operands.at(0).builder;
  std::vector<Type> pairs;
  for (const Value& operand : operands) pairs.insert(pairs.end(), 2, {operand.dtype(), {}});
  Block comparator = builder.region(pairs, [&](Builder&, const Values& elements) {
    Values a;
    Values b;
    for (size_t i = 0; i < elements.size(); ++i) (i % 2 == 0 ? a : b).push_back(elements[i]);
    return Values{before(a, b)};
  });
  return builder.emit_many("sort", operands, types_of(operands),
                           {{"dimension", dim}, {"is_stable", true}}, {std::move(comparator)});
}

Values reduce_together(const Values& operands, const Values& identities, const Dims& dims,
                       const std::function<Values(const Values& a, const Values& b)>& combine) {
  if (dims.empty()) return operands;
  Builder& builder = *operands.at(0).builder;
  Values twice = identities;
  twice.insert(twice.end(), identities.begin(), identities.end());
  Block combiner = builder.region(types_of(twice), [&](Builder&, const Values& elements) {
    const auto middle = elements.begin() + std::ssize(operands);
    return combine({elements.begin(), middle}, {middle, elements.end()});
  });

  std::vector<Type> types = types_of(operands);
  for (Type& type : types) type.shape = pick(type.shape, other_dims(type.rank(), dims));
  Values all = operands;
  all.insert(all.end(), identities.begin(), identities.end());
  return builder.emit_many("reduce", all, types, {{"dimensions", dense_array(dims)}},
                           {std::move(combiner)});
}

}  // namespace wholeop::ir
