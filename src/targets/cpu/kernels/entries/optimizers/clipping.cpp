// Clipping by the global norm. Gradients that are short enough are read once, and not written.

#include <string>

#include "targets/cpu/kernels/entries/optimizers/updates.h"

namespace wholeop::kernels::optimizers {
namespace {

std::string name_of(std::size_t place) { return "grad" + std::to_string(place); }

void plan_clipping(Plan& plan) {
  require(plan.attribute("norm_type").number() == 2, "the kernel takes only the Euclidean norm");
  const bool clips = plan.has("max_norm");
  std::vector<ir::Shape> shapes;
  ir::Dims sizes;
  for (std::size_t place = 0; place + (clips ? 1 : 0) < plan.signature().operands.size(); ++place)
    sizes.push_back(ir::element_count(shapes.emplace_back(plan.floats(name_of(place)))));
  if (clips) plan.operand("max_norm", {ir::DType::F32, {}});
  plan.float_result("total_norm", {});
  for (std::size_t place = 0; clips && place < shapes.size(); ++place)
    plan_overwrite(plan, name_of(place), shapes[place]);
  plan.set("sizes", ir::dense_array(sizes));
}

void clip(const Call& call) {
  const auto sizes = call.integers("sizes");
  const Output result = call.output("total_norm");
  const auto rounded = [&](double x) { return rounded_if(result.is_half, static_cast<float>(x)); };
  double squares = 0;
  for (std::size_t place = 0; place < sizes.size(); ++place) {
    const double norm =
        rounded(std::sqrt(sum_of_squares(call, call.input(name_of(place)), sizes[place])));
    squares += norm * norm;
  }
  const float total = rounded(std::sqrt(static_cast<float>(squares)));
  result.set(0, total);
  if (!call.input("max_norm")) return;
  const float factor = rounded(rounded(1 / rounded(total + 1e-6F)) * scalar(call, "max_norm"));
  if (factor >= 1) return;
  for (std::size_t place = 0; place < sizes.size(); ++place) {
    const Output gradient = call.output(name_of(place));
    call.parallel_for(sizes[place], shared_grain(call, sizes[place]), [=](auto begin, auto end) {
      simd::stream(begin, end, [=](auto at) { at.store(gradient, at.load(gradient) * factor); });
    });
  }
}

const Registration kClip("clip_grad_norm", {.version = 1, .plan = plan_clipping, .run = clip});

}  // namespace
}  // namespace wholeop::kernels::optimizers
