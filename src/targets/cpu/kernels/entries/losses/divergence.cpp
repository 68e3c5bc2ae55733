// The Kullback-Leibler divergence of a student from its teacher, with the linear layers of both.

#include <cmath>

#include "targets/cpu/kernels/entries/losses/linear_head.h"
#include "targets/cpu/kernels/float_mode.h"
#include "targets/cpu/kernels/simd/math.h"

namespace wholeop::kernels::losses {
namespace {

void plan_divergence(Plan& plan) {
  const HeadSizes sizes = plan_layer(plan, "");
  const HeadSizes teacher = plan_layer(plan, "teacher_");
  require(teacher.rows == sizes.rows && teacher.classes == sizes.classes,
          "the teacher must have the student's rows and classes");
  plan.optional_floats("grad_output", {sizes.rows});
  plan.optional_float_result("loss", {sizes.rows});
  plan_head(plan, sizes, 2);
  plan.optional_float_result("teacher_entropy", {sizes.rows});
}

struct Distribution {
  [[gnu::flatten]] Distribution(Input given, std::int64_t classes)
      : logits(given),
        peak(simd::reduce<simd::Maximum>(0, classes, [=](auto at) { return at.load(given); })),
        log_total(static_cast<float>(std::log(long_sum(
            classes, [&](auto at) { return simd::exp_bounded(at.load(given) - peak); })))) {}

  [[nodiscard]] auto logarithm(const auto& at) const { return at.load(logits) - peak - log_total; }

  Input logits;
  float peak;
  float log_total;
};

void divergence(const Call& call) {
  const FlushedDenormals flushed;
  const std::int64_t classes = call.integer("classes");
  const Input upstream = call.input("grad_output");
  const Output losses = call.output("loss");
  const Output entropies = call.output("teacher_entropy");
  run_head(call, [&](std::int64_t row, Input logits, Input taught, Output gradient) {
    const Distribution student(logits, classes);
    const Distribution teacher(taught, classes);
    const float factor = upstream ? upstream[row] : 0;
    const double loss = long_sum(classes, [&](auto at) {
      const auto own = student.logarithm(at);
      const auto wanted = teacher.logarithm(at);
      const auto weight = simd::exp_bounded(wanted);
      if (gradient) at.store(gradient, (simd::exp_bounded(own) - weight) * factor);
      // A class that the teacher rules out adds nothing.
      return weight * (where_negative(0.0F - weight, wanted, 0.0F) - own);
    });
    if (losses) losses.set(row, static_cast<float>(loss));
    if (!entropies) return;
    const double negated = long_sum(classes, [&](auto at) {
      const auto weight = simd::exp_bounded(teacher.logarithm(at));
      return weight * where_negative(0.0F - weight, teacher.logarithm(at), 0.0F);
    });
    entropies.set(row, static_cast<float>(-negated));
  });
}

const Registration kDivergence("linear_kl_div",
                               {.version = 1, .plan = plan_divergence, .run = divergence});

}  // namespace
}  // namespace wholeop::kernels::losses
