// Float32 arithmetic on so few elements that setting up an ATen op takes longer than the work.
#include <algorithm>
#include <array>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

constexpr std::int64_t kMostElements = 8192;
constexpr std::int64_t kMostMultiplications = 4096;

void each_of(float* result, std::int64_t count, const float* a, std::int64_t a_step, const float* b,
             std::int64_t b_step, const auto& formula) {
  // Apart, so that the usual cases are vectorized.
  if (a_step == 1 && b_step == 1) {
    for (std::int64_t i = 0; i < count; ++i) result[i] = formula(a[i], b[i]);
  } else if (a_step == 1 && b_step == 0) {
    for (std::int64_t i = 0; i < count; ++i) result[i] = formula(a[i], *b);
  } else {
    for (std::int64_t i = 0; i < count; ++i) result[i] = formula(a[i * a_step], b[i * b_step]);
  }
}

/// `formula` takes an element of the first operand, one of the second, and the third, which is a
/// scalar. Those that the call lacks stand in as the first.
Step elementwise(const ops::Call& call, auto formula) {
  const ir::Type& type = call.result();
  const std::array<size_t, 2> places{0, call.operands.size() > 1 ? 1U : 0U};
  const auto run = [&call, &type, places, formula, count = type.elements()](
                       Arrays& operands, Arrays& results, const Wishes&) {
    std::array<float, 3> numbers{};
    std::array<const float*, 2> sources{};
    std::array<std::int64_t, 2> steps{};
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].number != nullptr) numbers.at(i) = ir::number_as<float>(*operands[i].number);
    }
    if (operands.size() > 2 && operands[2].number == nullptr) numbers[2] = *operands[2].as<float>();
    bool is_flat = true;
    for (size_t i = 0; i < 2; ++i) {
      const Array& operand = operands[places.at(i)];
      const std::int64_t elements = call.operands[places.at(i)].type.elements();
      sources.at(i) = operand.number != nullptr ? &numbers.at(places.at(i)) : operand.as<float>();
      steps.at(i) = elements == 1 ? 0 : 1;
      is_flat = is_flat && (elements == 1 || (elements == count && operand.strides.empty()));
    }
    const auto pair = [&, third = numbers[2]](float a, float b) { return formula(a, b, third); };
    auto* next = results.emplace_back(allocate(type)).as<float>();
    if (is_flat) return each_of(next, count, sources[0], steps[0], sources[1], steps[1], pair);

    const auto strides_at = [&](size_t i) {
      return broadcast_strides(operands[i], call.operands[i].type.shape, type.shape);
    };
    const std::array strides{strides_at(places[0]), strides_at(places[1])};
    for_each_row(type.shape, strides, [&](const auto& offsets) {
      each_of(next, type.shape.back(), sources[0] + offsets[0], strides[0].back(),
              sources[1] + offsets[1], strides[1].back(), pair);
      next += type.shape.back();
    });
  };
  return {.run = run, .kind = Step::Kind::Small};
}

/// The last two operands are matrices, and one before them is a bias.
Step product(const ops::Call& call) {
  const size_t left = call.operands.size() - 2;
  const ir::Type& type = call.result();
  const auto is_one = [](const ir::NamedAttribute& factor) {
    return factor.value.as_if<ir::List>() == nullptr && factor.value.number() == 1;
  };
  if (type.rank() != 2 || !std::ranges::all_of(call.attributes, is_one)) return {};
  const std::int64_t depth = call.operands[left].type.shape[1];
  if (depth > kMostMultiplications / type.elements()) return {};
  const auto run = [&call, &type, left, depth](Arrays& operands, Arrays& results, const Wishes&) {
    const auto strides = [&](size_t i) {
      return strides_of(operands[i], call.operands[i].type.shape);
    };
    const Strides a = strides(left);
    const Strides b = strides(left + 1);
    const Strides bias =
        left > 0 ? broadcast_strides(operands[0], call.operands[0].type.shape, type.shape)
                 : Strides();
    auto* next = results.emplace_back(allocate(type)).as<float>();
    for (std::int64_t row = 0; row < type.shape[0]; ++row) {
      const float* const x = operands[left].as<float>() + row * a[0];
      for (std::int64_t column = 0; column < type.shape[1]; ++column) {
        const float* const y = operands[left + 1].as<float>() + column * b[1];
        float sum = 0;
        for (std::int64_t i = 0; i < depth; ++i) sum += x[i * a[1]] * y[i * b[0]];
        *next++ = left > 0 ? sum + operands[0].as<float>()[row * bias[0] + column * bias[1]] : sum;
      }
    }
  };
  return {.run = run, .kind = Step::Kind::Small};
}

}  // namespace

Step small_step(const ops::Call& call) {
  const ir::Type& type = call.result();
  const auto fits = [](const ops::Operand& operand) {
    return operand.is_scalar || operand.type.dtype == ir::DType::F32;
  };
  if (type.dtype != ir::DType::F32 || type.elements() == 0 || type.elements() > kMostElements ||
      !std::ranges::all_of(call.operands, fits))
    return {};
  const std::string& name = call.entry->name;
  if (name == "mm" || name == "addmm") return product(call);
  if (!call.attributes.empty()) return {};
  if (name == "add")
    return elementwise(call, [](float a, float b, float alpha) { return a + alpha * b; });
  if (name == "sub")
    return elementwise(call, [](float a, float b, float alpha) { return a - alpha * b; });
  if (name == "rsub")
    return elementwise(call, [](float a, float b, float alpha) { return b - alpha * a; });
  if (name == "mul") return elementwise(call, [](float a, float b, float) { return a * b; });
  if (name == "div") return elementwise(call, [](float a, float b, float) { return a / b; });
  if (name == "neg") return elementwise(call, [](float a, float, float) { return -a; });
  if (name == "relu")
    return elementwise(call, [](float a, float, float) { return a < 0 ? 0.0F : a; });
  if (name == "tanh_backward")
    return elementwise(call, [](float grad, float y, float) { return grad * (1 - y * y); });
  if (name == "sigmoid_backward")
    return elementwise(call, [](float grad, float y, float) { return grad * (1 - y) * y; });
  return {};
}

}  // namespace wholeop::interpreter
