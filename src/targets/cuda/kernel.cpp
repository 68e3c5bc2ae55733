#include "targets/cuda/kernel.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "ops/emit.h"
#include "ops/formulas/random_bits.h"

namespace wholeop::cuda {
namespace {

/// Four roundings of bfloat16. Right kernels lie well within it, and a wrong layout, mask or scale
/// gives errors as large as the values.
constexpr double kTolerance = 0x1p-5;

ops::Call call_of(const ops::Entry& entry, const ir::Signature& signature) {
  ops::Call call{.entry = &entry, .attributes = signature.attributes};
  const auto& names = get(signature.attributes, "operand_names").as<ir::List>();
  for (size_t i = 0; i < signature.operands.size(); ++i)
    call.operands.push_back({names.at(i).as<std::string>(), signature.operands[i]});
  for (size_t i = 0; i < signature.results.size(); ++i)
    call.results.push_back(
        {static_cast<size_t>(signature.result_places.at(i)), signature.results[i]});
  std::erase_if(call.attributes, [](const auto& each) { return each.name.ends_with("_names"); });
  return call;
}

/// The largest error, as a multiple of the tolerance at the size of its row and of the whole.
Value excess(Value actual, Value expected) {
  const Value size = abs(wide(expected));
  const Dims all = ir::dims_between(0, size.rank());
  // A log-sum-exp is its own row, and may be as large as a mask.
  const Value scale = is_half(expected.dtype())
                          ? reduce("maximum", size, {size.rank() - 1}, true) + mean(size, all)
                          : size + 1;
  const Value error = abs(wide(actual) - wide(expected));
  const Value share = select(equal(actual, expected), 0, error / scale / kTolerance);
  return reduce("maximum", select(is_nan(share), std::numeric_limits<double>::infinity(), share),
                all);
}

ir::Module trial_of(const Definition& definition, const ops::Call& call,
                    const ir::Builder::Body& emit) {
  ir::Module module;
  ir::Builder builder(module);
  const Value key = bitcast(builder.add_argument({DType::I64, {}}), DType::U64);
  const Values made = definition.sample(call, key);
  const Values operands = builder.emit_many("optimization_barrier", made, types_of(made));
  const Values actual = emit(builder, operands);
  const Values expected = ops::Context(builder, call, operands).lower();
  Value worst = constant(builder, {DType::F32, {}}, 0.0);
  for (size_t i = 0; i < actual.size(); ++i) worst = maximum(worst, excess(actual[i], expected[i]));
  builder.set_results({worst});
  return module;
}

ir::KernelPlan plan(const Definition& definition, const ops::Call& call,
                    const ir::Signature& signature) {
  const auto is_empty = [](const ir::Type& type) { return type.elements() == 0; };
  if (std::ranges::any_of(signature.operands, is_empty)) return ir::Declined{"an operand is empty"};
  if (const std::string_view reason = definition.objection(call); !reason.empty())
    return ir::Declined{std::string(reason)};
  ops::emit_alone(call);
  ir::KernelCall made;
  made.emit = [&definition, call, signature](ir::Builder& builder, const Values& operands) {
    ops::Context op(builder, call, operands);
    const Values all = definition.emit(op, signature);
    Values results;
    for (const ops::Result& result : call.results)
      results.push_back(
          reshape(convert(all.at(result.index), result.type.dtype), result.type.shape));
    return results;
  };
  made.trial = [&definition, call, emit = made.emit] { return trial_of(definition, call, emit); };
  return made;
}

}  // namespace

ir::Kernel make_kernel(const std::string& entry, int version, const Definition& definition) {
  return {.composite = std::string(ops::kCompositePrefix) + entry,
          .version = version,
          .platform = "cuda",
          .plan = [entry, &definition](const ir::Signature& signature) -> ir::KernelPlan {
            try {
              return plan(definition, call_of(ops::entry(entry), signature), signature);
            } catch (const std::exception&) {  // The module may come from anywhere.
              return ir::Declined{"its operands or attributes are not those of the catalogue"};
            }
          }};
}

Value noise(Value key, std::int64_t number, const ir::Type& type) {
  return convert(ops::standard_normal(ops::split_key(key, number), {DType::F32, type.shape}),
                 type.dtype);
}

}  // namespace wholeop::cuda
