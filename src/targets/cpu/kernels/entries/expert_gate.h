// What lies between an expert's two products, for one row. ops/entries/experts.cpp defines it.
#pragma once

#include <limits>

#include "targets/cpu/kernels/entries/activations.h"

namespace wholeop::kernels {

/// Each thread needs its own.
class ExpertGate {
 public:
  static void plan(Plan& plan) {
    Activation::plan(plan);
    const auto pass_on = [&](const char* name, double absent) {
      const ir::Attribute* const given = ir::find(plan.signature().attributes, name);
      plan.set(name, given != nullptr ? given->number() : absent);
    };
    for (const char* name : {"gate_limit", "activation_limit", "up_limit"})
      pass_on(name, std::numeric_limits<double>::infinity());
    pass_on("up_offset", 0);
    pass_on("sharpness", 1);
    const bool is_gated = plan.attribute("gated").as<bool>();
    const ir::Attribute* const interleaved = ir::find(plan.signature().attributes, "interleaved");
    plan.set("gated", is_gated);
    plan.set("interleaved", is_gated && interleaved != nullptr && interleaved->as<bool>());
  }

  ExpertGate(const Call& call, std::int64_t width)
      : activation_(call),
        width_(width),
        is_gated_(call.flag("gated")),
        is_interleaved_(call.flag("interleaved")),
        gate_limit_(static_cast<float>(call.real("gate_limit"))),
        activation_limit_(static_cast<float>(call.real("activation_limit"))),
        up_limit_(static_cast<float>(call.real("up_limit"))),
        up_offset_(static_cast<float>(call.real("up_offset"))),
        sharpness_(static_cast<float>(call.real("sharpness"))),
        memory_(6 * width) {}

  [[gnu::flatten]] void forward(Input projected, Output result) const {
    const Input halves = in_halves(projected);
    activate(halves, nullptr);
    simd::for_each(0, width_, [&](auto at) {
      const auto value = at.load(values());
      at.store(result, is_gated_ ? value * factor(at.load(halves + width_)) : value);
    });
  }

  /// Stores the gate's value times `weight`, and the gradient of `projected`. Gives the weight's.
  [[gnu::flatten]] float backward(Input projected, const float* unweighted, float weight,
                                  Output weighted, Output gradient) const {
    const Input halves = in_halves(projected);
    activate(halves, slopes());
    const Output of_halves = is_interleaved_ ? sorted() : gradient;
    const float total = simd::reduce<simd::Sum>(0, width_, [&](auto at) {
      const auto upstream = at.load(unweighted) * weight;
      auto value = at.load(values());
      auto of_gate = upstream * at.load(slopes());
      if (is_gated_) {
        const auto up = at.load(halves + width_);
        at.store(of_halves + width_, where_negative(up_limit_ - abs(up), 0.0F, upstream * value));
        value = value * factor(up);
        of_gate = of_gate * factor(up);
      }
      at.store(of_halves, of_gate);
      at.store(weighted, value * weight);
      return value * at.load(unweighted);
    });
    if (is_interleaved_) {
      for (std::int64_t i = 0; i < width_; ++i) {
        pairs()[2 * i] = sorted()[i];
        pairs()[2 * i + 1] = sorted()[width_ + i];
      }
      simd::copy(pairs(), 2 * width_, gradient);
    }
    return total;
  }

 private:
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  [[nodiscard]] float* values() const { return memory_.data(); }
  [[nodiscard]] float* slopes() const { return memory_.data() + width_; }
  [[nodiscard]] float* pairs() const { return memory_.data() + 2 * width_; }
  [[nodiscard]] float* sorted() const { return memory_.data() + 4 * width_; }

  [[nodiscard]] Input in_halves(Input projected) const {
    if (!is_interleaved_) return projected;
    simd::copy(projected, 2 * width_, pairs());
    for (std::int64_t i = 0; i < width_; ++i) {
      sorted()[i] = pairs()[2 * i];
      sorted()[width_ + i] = pairs()[2 * i + 1];
    }
    return sorted();
  }

  void activate(Input gate, float* slopes) const {
    if (gate_limit_ == kNoLimit && activation_limit_ == kNoLimit && sharpness_ == 1)
      return activation_(gate, width_, values(), slopes);
    simd::for_each(0, width_, [&](auto at) {
      at.store(values(), smaller(gate_limit_, at.load(gate)) * sharpness_);
    });
    activation_(values(), width_, values(), slopes);
    simd::for_each(0, width_, [&, inverse = 1 / sharpness_](auto at) {
      const auto value = at.load(values()) * inverse;
      at.store(values(), smaller(activation_limit_, value));
      if (slopes == nullptr) return;
      const auto slope = where_negative(activation_limit_ - value, 0.0F, at.load(slopes));
      at.store(slopes, where_negative(gate_limit_ - at.load(gate), 0.0F, slope));
    });
  }

  template <typename Vector>
  [[nodiscard]] Vector factor(const Vector& up) const {
    return larger(-up_limit_, smaller(up_limit_, up)) + up_offset_;
  }

  Activation activation_;
  std::int64_t width_;
  bool is_gated_;
  bool is_interleaved_;
  float gate_limit_;
  float activation_limit_;
  float up_limit_;
  float up_offset_;
  float sharpness_;
  Buffer memory_;
};

}  // namespace wholeop::kernels
