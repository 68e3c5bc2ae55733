// Pads with a constant. ATen fills the whole result first, and copies even where it only crops, as
// the gradient does.
#include <algorithm>
#include <cstdint>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

/// `pads` has the two sides of each dimension, from the last on.
Step crop(const ops::Call& call, const ir::Dims& pads) {
  return {[&call, pads](Arrays& operands, Arrays& results, const Wishes&) {
    const ir::Type& type = call.result();
    const Strides strides = strides_of(operands[0], call.operands[0].type.shape);
    Array& result = results.emplace_back(std::move(operands[0]));
    for (std::size_t side = 0; side < pads.size(); side += 2)
      result.data -= pads[side] * strides[strides.size() - 1 - side / 2] * byte_width(type.dtype);
    result.strides = simplified(type.shape, strides);
  }};
}

/// For the last two dimensions.
Step frame(const ops::Call& call, std::int64_t top, std::int64_t left) {
  const auto run = [&call, top, left](Arrays& operands, Arrays& results, const Wishes&) {
    constexpr std::int64_t kChunk = 1U << 15U;
    const ir::Type& from = call.operands[0].type;
    const ir::Shape& shape = call.result().shape;
    const std::int64_t height = from.shape[from.rank() - 2];
    const std::int64_t width = from.shape.back();
    const std::int64_t plane = shape[shape.size() - 2] * shape.back();
    arrange(operands[0], from);
    const auto value = ir::number_as<float>(*operands[1].number);
    const float* const source = operands[0].as<float>();
    auto* const target = results.emplace_back(allocate(call.result())).as<float>();
    const auto fill = [&](std::int64_t begin, std::int64_t end) {
      float* filled = target + begin * plane;
      for (auto place = begin; place < end; ++place) {
        for (std::int64_t row = 0; row < height; ++row) {
          float* const line = target + place * plane + (top + row) * shape.back() + left;
          std::fill(filled, line, value);
          filled = std::copy_n(source + (place * height + row) * width, width, line);
        }
      }
      std::fill(filled, target + end * plane, value);
    };
    for_each_chunk(from.elements() / (height * width), kChunk / plane + 1, fill);
  };
  return {.run = run, .kind = Step::Kind::Pointwise};
}

}  // namespace

Step padding_step(const ops::Call& call) {
  if (call.entry->name != "constant_pad_nd" || call.result().elements() == 0) return {};
  const ir::Type& from = call.operands[0].type;
  ir::Dims pads = get(call.attributes, "pad").integers();
  if (std::ranges::all_of(pads, [](std::int64_t pad) { return pad <= 0; })) return crop(call, pads);
  const bool is_usual = from.dtype == ir::DType::F32 && from.rank() >= 2 && from.elements() > 0 &&
                        pads.size() <= 4 && std::ranges::min(pads) >= 0 &&
                        call.operands[1].is_scalar && !is_complex(call.operands[1].type.dtype);
  pads.resize(4);
  return is_usual ? frame(call, pads[2], pads[0]) : Step();
}

}  // namespace wholeop::interpreter
