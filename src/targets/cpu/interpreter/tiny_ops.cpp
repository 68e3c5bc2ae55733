// Comparisons, choices and the like on so few elements that setting up an ATen op takes many times
// as long as the work. torch.distributions and generate() are mostly made of these.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

using ir::DType;

constexpr std::int64_t kLargestTiny = 512;

/// Each op works on floats, or else on integers, of which bools are two.
template <typename T>
using Elements = std::array<T, kLargestTiny>;

template <typename T>
void load(Array& operand, const ir::Type& type, const ir::Shape& shape, Elements<T>& elements) {
  const std::int64_t count = ir::element_count(shape);
  if (operand.number != nullptr) {
    std::fill_n(elements.begin(), count, ir::number_as<T>(*operand.number));
    return;
  }
  const std::int64_t step = type.elements() == 1 ? 0 : 1;
  if (step == 1) spread(operand, type, shape);
  for (std::int64_t i = 0; i < count; ++i) {
    if (type.dtype == DType::F32) {
      elements[i] = static_cast<T>(operand.as<float>()[i * step]);
    } else if (type.dtype == DType::I64) {
      elements[i] = static_cast<T>(operand.as<std::int64_t>()[i * step]);
    } else {
      elements[i] = operand.as<std::uint8_t>()[i * step] != 0 ? 1 : 0;
    }
  }
}

/// The formula takes three elements, of which those that the call lacks are 0.
template <typename T>
Step each(const ops::Call& call, T (*formula)(T, T, T)) {
  const auto run = [&call, formula](Arrays& operands, Arrays& results, const Wishes&) {
    const ir::Type& type = call.result();
    std::array<Elements<T>, 3> given;
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (i < operands.size()) {
        load(operands[i], call.operands[i].type, type.shape, given[i]);
      } else {
        std::fill_n(given[i].begin(), type.elements(), 0);
      }
    }
    const Array& result = results.emplace_back(allocate(type));
    for (std::int64_t i = 0, count = type.elements(); i < count; ++i) {
      const T value = formula(given[0][i], given[1][i], given[2][i]);
      if (type.dtype == DType::Bool) {
        result.as<bool>()[i] = value != 0;
      } else {
        result.as<T>()[i] = value;
      }
    }
  };
  return {.run = run, .kind = Step::Kind::Small};
}

template <typename T>
T larger(T a, T b) {
  return a < b || std::isnan(b) ? b : a;
}

template <typename T>
T smaller(T a, T b) {
  return b < a || std::isnan(b) ? b : a;
}

template <typename T, typename Test>
T test(T a, T b, T /*c*/) {
  return Test()(a, b) ? 1 : 0;
}

template <typename T>
using Function = T (*)(T, T, T);

/// Of a call that gives bools, or null.
template <typename T>
Function<T> test_named(const std::string& name) {
  if (name == "eq") return test<T, std::equal_to<>>;
  if (name == "ne") return test<T, std::not_equal_to<>>;
  if (name == "lt") return test<T, std::less<>>;
  if (name == "le") return test<T, std::less_equal<>>;
  if (name == "gt") return test<T, std::greater<>>;
  if (name == "ge") return test<T, std::greater_equal<>>;
  if (name == "bitwise_and" || name == "logical_and") return test<T, std::logical_and<>>;
  if (name == "bitwise_or" || name == "logical_or") return test<T, std::logical_or<>>;
  if (name == "bitwise_not" || name == "logical_not") return test<T, std::equal_to<>>;
  return nullptr;
}

/// Integers wrap, as in eager.
template <typename Operation>
std::int64_t wrapping(std::int64_t a, std::int64_t b) {
  return static_cast<std::int64_t>(
      Operation()(static_cast<std::uint64_t>(a), static_cast<std::uint64_t>(b)));
}

template <typename T>
Function<T> formula_of(const ops::Call& call) {
  const std::string& name = call.entry->name;
  if (name == "where") return [](T condition, T a, T b) { return condition != 0 ? a : b; };
  if (name == "convert") {
    // One that keeps the dtype copies nothing. The shapes may also differ without broadcasting.
    const ir::Type& from = call.operands[0].type;
    const bool is_cast = from.dtype != call.result().dtype &&
                         (from.shape == call.result().shape || from.elements() == 1);
    return is_cast ? [](T a, T, T) { return a; } : Function<T>();
  }
  if (call.result().dtype == DType::Bool) return test_named<T>(name);
  if (name == "masked_fill") return [](T a, T mask, T b) { return mask != 0 ? b : a; };
  const bool clamps = name == "clamp";
  if (clamps && call.operands.size() == 3)
    return [](T a, T low, T high) { return smaller(larger(a, low), high); };
  if (name == "maximum" || (clamps && call.find("min")))
    return [](T a, T b, T) { return larger(a, b); };
  if (name == "minimum" || (clamps && call.find("max")))
    return [](T a, T b, T) { return smaller(a, b); };
  if constexpr (std::is_same_v<T, float>) {
    if (name == "abs") return [](T a, T, T) { return std::abs(a); };
    if (name == "sqrt") return [](T a, T, T) { return std::sqrt(a); };
    if (name == "log") return [](T a, T, T) { return std::log(a); };
  } else {
    using Times = std::multiplies<>;
    if (name == "mul") return [](T a, T b, T) { return wrapping<Times>(a, b); };
    if (name == "add")
      return [](T a, T b, T alpha) { return wrapping<std::plus<>>(a, wrapping<Times>(b, alpha)); };
    if (name == "sub")
      return [](T a, T b, T alpha) { return wrapping<std::minus<>>(a, wrapping<Times>(b, alpha)); };
  }
  return nullptr;
}

template <typename T>
Step step_for(const ops::Call& call) {
  const Function<T> formula = formula_of<T>(call);
  return formula != nullptr ? each(call, formula) : Step();
}

bool is_usual(DType dtype) {
  return dtype == DType::F32 || dtype == DType::I64 || dtype == DType::Bool;
}

}  // namespace

Step tiny_step(const ops::Call& call) {
  const ir::Type& type = call.result();
  if (call.operands.empty() || call.operands.size() > 3 || !call.attributes.empty() ||
      !is_usual(type.dtype) || type.elements() == 0 || type.elements() > kLargestTiny)
    return {};
  bool has_floats = false;
  for (const ops::Operand& operand : call.operands) {
    if (!is_usual(operand.type.dtype)) return {};
    has_floats = has_floats || operand.type.dtype == DType::F32;
  }
  // Casting a float to an integer is ATen's to do.
  if (type.dtype == DType::I64) return has_floats ? Step() : step_for<std::int64_t>(call);
  return has_floats || type.dtype == DType::F32 ? step_for<float>(call)
                                                : step_for<std::int64_t>(call);
}

}  // namespace wholeop::interpreter
