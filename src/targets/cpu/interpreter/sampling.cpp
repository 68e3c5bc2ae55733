// Draws the numbers that the decompositions in ops/entries/random*.cpp define. Walking those would
// take up to ten times as long as eager's op.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <numeric>
#include <span>
#include <vector>

#include "eager/dtypes.h"
#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/kernels/random_bits.h"

namespace wholeop::interpreter {
namespace {

using kernels::RandomStream;

/// The seed and the offset are the last operands.
RandomStream stream_of(const Arrays& operands) {
  return {*operands[operands.size() - 2].as<std::uint64_t>(), *operands.back().as<std::uint64_t>()};
}

/// In [0, 1).
float unit_at(RandomStream stream, std::int64_t index) {
  return static_cast<float>(
             static_cast<std::int32_t>(stream.at(static_cast<std::uint32_t>(index)) >> 8U)) *
         0x1p-24F;
}

constexpr std::int64_t kChunk = 4096;

/// Has `fill(stream, first, count, numbers)` fill the result a chunk at a time.
Step in_chunks(const ops::Call& call, auto fill) {
  if (call.result().dtype != ir::DType::F32) return {};
  const auto run = [&type = call.result(), fill](Arrays& operands, Arrays& results, const Wishes&) {
    const RandomStream stream = stream_of(operands);
    auto* const numbers = results.emplace_back(allocate(type)).as<float>();
    for_each_chunk(type.elements(), kChunk, [&](std::int64_t begin, std::int64_t end) {
      fill(stream, begin, end - begin, numbers + begin);
    });
  };
  return {.run = run, .kind = Step::Kind::Pointwise};
}

Step uniform(const ops::Call& call) {
  const double from = ir::get(call.attributes, "from").number();
  const double to = ir::get(call.attributes, "to").number();
  return in_chunks(call,
                   [low = static_cast<float>(from), high = static_cast<float>(to),
                    width = static_cast<float>(to - from)](RandomStream stream, std::int64_t first,
                                                           std::int64_t count, float* numbers) {
                     for (std::int64_t i = 0; i < count; ++i) {
                       const float drawn = low + width * unit_at(stream, first + i);
                       numbers[i] = drawn < high ? drawn : low;
                     }
                   });
}

Step coins(const ops::Call& call) {
  const double chance = ir::get(call.attributes, "p").number();
  if (chance >= 1) return {};
  return in_chunks(
      call, [end = static_cast<std::uint32_t>(std::ldexp(chance, 32))](
                RandomStream stream, std::int64_t first, std::int64_t count, float* numbers) {
        for (std::int64_t i = 0; i < count; ++i)
          numbers[i] = stream.at(static_cast<std::uint32_t>(first + i)) < end ? 1.0F : 0.0F;
      });
}

/// From uniform numbers and angles, the two factors of normal numbers, each in place.
void make_radii_and_cosines(std::span<float> numbers, std::span<float> turns) {
  constexpr std::size_t kMostOneByOne = 256;
  if (numbers.size() <= kMostOneByOne) {
    for (float& each : numbers) each = std::sqrt(-2 * std::log(each));
    for (float& each : turns) each = std::cos(each);
    return;
  }
  const auto tensor = [](std::span<float> data) {
    return tensor_of({.data = reinterpret_cast<std::byte*>(data.data())}, {std::ssize(data)},
                     at::kFloat);
  };
  tensor(turns).cos_();
  const at::Tensor logarithms = tensor(numbers).log_();
  for (float& each : numbers) each *= -2;
  logarithms.sqrt_();
}

constexpr float kFullTurn = 2 * std::numbers::pi_v<float>;

Step normal(const ops::Call& call) {
  const auto mean = static_cast<float>(ir::get(call.attributes, "mean").number());
  const auto spread = static_cast<float>(ir::get(call.attributes, "std").number());
  return in_chunks(
      call, [mean, spread, total = call.result().elements()](
                RandomStream stream, std::int64_t first, std::int64_t count, float* numbers) {
        std::vector<float> turns(count);
        for (std::int64_t i = 0; i < count; ++i) numbers[i] = 1 - unit_at(stream, first + i);
        for (std::int64_t i = 0; i < count; ++i)
          turns[i] = kFullTurn * unit_at(stream, total + first + i);
        make_radii_and_cosines({numbers, turns.size()}, turns);
        for (std::int64_t i = 0; i < count; ++i) numbers[i] = mean + spread * numbers[i] * turns[i];
      });
}

/// In (0, 1).
float open_unit_at(RandomStream stream, std::int64_t index) {
  return std::min(
      (static_cast<float>(stream.at(static_cast<std::uint32_t>(index))) + 0.5F) * 0x1p-32F,
      1 - 0x1p-24F);
}

/// With a mean and a deviation for each element, as a policy has them.
Step shifted_normal(const ops::Call& call) {
  const Step standard = in_chunks(
      call, [](RandomStream stream, std::int64_t first, std::int64_t count, float* numbers) {
        std::vector<float> turns(count);
        const RandomStream radii = stream.split(0);
        const RandomStream angles = stream.split(1);
        for (std::int64_t i = 0; i < count; ++i) numbers[i] = open_unit_at(radii, first + i);
        for (std::int64_t i = 0; i < count; ++i)
          turns[i] = kFullTurn * open_unit_at(angles, first + i);
        make_radii_and_cosines({numbers, turns.size()}, turns);
        for (std::int64_t i = 0; i < count; ++i) numbers[i] *= turns[i];
      });
  const auto is_float = [&](std::size_t place) {
    return call.operands[place].type.dtype == ir::DType::F32;
  };
  if (!standard.run || !is_float(0) || !is_float(1) || call.result().elements() == 0) return {};
  const auto run = [&call, draw = standard.run](Arrays& operands, Arrays& results,
                                                const Wishes& wishes) {
    draw(operands, results, wishes);
    for (const std::size_t place : {0, 1})
      spread(operands[place], call.operands[place].type, call.result().shape);
    const float* mean = operands[0].as<float>();
    const float* deviation = operands[1].as<float>();
    for (float& each : std::span(results[0].as<float>(), call.result().elements()))
      each = *mean++ + *deviation++ * each;
  };
  return {.run = run, .kind = Step::Kind::Pointwise};
}

Step permutation(const ops::Call& call) {
  const auto run = [&type = call.result()](Arrays& operands, Arrays& results, const Wishes&) {
    const RandomStream high = stream_of(operands).split(0);
    const RandomStream low = stream_of(operands).split(1);
    const ir::Type words{ir::DType::I64, type.shape};
    const Array keys = allocate(words);
    // With the top bit turned, signed numbers sort as these would unsigned.
    for (std::int64_t i = 0; i < type.shape[0]; ++i) {
      const auto index = static_cast<std::uint32_t>(i);
      keys.as<std::uint64_t>()[i] =
          std::uint64_t{high.at(index) ^ 1U << 31U} << 32U | low.at(index);
    }
    results.push_back(array_of(
        tensor_of(keys, words).argsort(/*stable=*/true, 0).to(eager::scalar_type_of(type.dtype))));
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

/// As a policy draws each action, and a language model each token.
Step categories(const ops::Call& call) {
  const ir::Type& type = call.operands[0].type;
  const std::int64_t draws = call.result().shape.back();
  if (type.dtype != ir::DType::F32 || type.elements() == 0 ||
      (draws > 1 && !ir::get(call.attributes, "replacement").as<bool>()))
    return {};
  const auto run = [&call, &type, draws](Arrays& operands, Arrays& results, const Wishes&) {
    arrange(operands[0], type);
    const RandomStream stream = stream_of(operands);
    const RandomStream high = stream.split(0);
    const RandomStream low = stream.split(1);
    auto* const places = results.emplace_back(allocate(call.result())).as<std::int64_t>();
    const std::int64_t width = type.shape.back();
    std::vector<double> totals(width);
    for (std::int64_t i = 0; i < call.result().elements(); ++i) {
      if (i % draws == 0) {
        const float* const weights = operands[0].as<float>() + i / draws * width;
        std::inclusive_scan(weights, weights + width, totals.begin(), std::plus<>(), 0.0);
      }
      const auto index = static_cast<std::uint32_t>(i);
      const std::uint64_t word = std::uint64_t{high.at(index)} << 32U | low.at(index);
      const double mark = (static_cast<double>(word >> 12U) + 0.5) * 0x1p-52 * totals.back();
      places[i] = std::min(std::ranges::lower_bound(totals, mark) - totals.begin(), width - 1);
    }
  };
  return {.run = run, .kind = Step::Kind::Aten};
}

}  // namespace

Step sampling_step(const ops::Call& call) {
  const std::string& name = call.entry->name;
  if (name == "uniform") return uniform(call);
  if (name == "bernoulli") return coins(call);
  if (name == "normal") return normal(call);
  if (name == "normal_tensors") return shifted_normal(call);
  if (name == "randperm") return permutation(call);
  return name == "multinomial" ? categories(call) : Step();
}

}  // namespace wholeop::interpreter
