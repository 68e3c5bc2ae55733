// Draws categories, as a policy does for each action and a language model for each token. Walking
// the decomposition's search would take ten times as long as eager's op.
#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/kernels/random_bits.h"

namespace wholeop::interpreter {

Step sampling_step(const ops::Call& call) {
  if (call.entry->name != "multinomial") return {};
  const ir::Type& type = call.operands[0].type;
  const std::int64_t draws = call.result().shape.back();
  if (type.dtype != ir::DType::F32 || type.elements() == 0 ||
      (draws > 1 && !ir::get(call.attributes, "replacement").as<bool>()))
    return {};
  const auto run = [&call, &type, draws](Arrays& operands, Arrays& results, const Wishes&) {
    arrange(operands[0], type);
    const kernels::RandomStream stream(*operands[1].as<std::uint64_t>(),
                                       *operands[2].as<std::uint64_t>());
    const kernels::RandomStream high = stream.split(0);
    const kernels::RandomStream low = stream.split(1);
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

}  // namespace wholeop::interpreter
