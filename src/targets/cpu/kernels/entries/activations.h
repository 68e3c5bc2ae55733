// The `activation` attribute of the ops that contain one.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/simd/activations.h"
#include "targets/cpu/kernels/simd/loops.h"

namespace wholeop::kernels {

class Activation {
 public:
  static void plan(Plan& plan) {
    const auto* const found =
        std::ranges::find(kNames, plan.attribute("activation").as<std::string>());
    require(found != kNames.end(), "the activation is unknown");
    plan.set("activation", std::int64_t{found - kNames.begin()});
  }

  explicit Activation(const Call& call) : place_(call.integer("activation")) {}

  /// Either result may be null, or take the place of `x`.
  void operator()(Input x, std::int64_t count, Output values, float* slopes = nullptr) const {
    const auto with = [=](auto function) {
      simd::for_each(0, count, [=](auto at) {
        const auto given = at.load(x);
        if (values) at.store(values, function.value(given));
        if (slopes != nullptr) at.store(slopes, function.slope(given));
      });
    };
    if (place_ == 0) with(simd::Identity{});
    if (place_ == 1) with(simd::Relu{});
    if (place_ == 2) with(simd::SquaredRelu{});
    if (place_ == 3) with(simd::Silu{});
    if (place_ == 4) with(simd::ExactGelu{});
    if (place_ == 5) with(simd::TanhGelu{});
  }

 private:
  static constexpr std::array<std::string_view, 6> kNames{"identity", "relu", "relu2",
                                                          "silu",     "gelu", "gelu_tanh"};
  std::int64_t place_;
};

}  // namespace wholeop::kernels
