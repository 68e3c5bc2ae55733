// tests/raising/spellings.py checks each of these against its small ops.
#include "device/raising/spellings.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "device/device.h"
#include "device/raising/masks.h"

namespace wholeop::device {
namespace raising {
namespace {

Pattern tanh(const Pattern& x) { return apply(Op::Tanh, {x}); }
Pattern mean(const Pattern& x) { return apply(Op::Mean, {x}); }
Pattern cat(const Pattern& a, const Pattern& b) { return apply(Op::Concatenate, {a, b}); }
Pattern stack(const Pattern& a, const Pattern& b) { return apply(Op::Stack, {a, b}); }

const Pattern x = kInput;

constexpr double kCubic = 0.044715;
const double kSlope = std::sqrt(2 / std::numbers::pi);
const Pattern expanded = kSlope * (x + kCubic * x * x * x);
const Pattern factored = kSlope * x * (1.0 + kCubic * x * x);
const Pattern gelu_tanh = tanh(either({expanded, factored}));

Pattern tanh_gelu() { return 0.5 * x * (1.0 + gelu_tanh); }

Pattern erf_gelu() { return 0.5 * x * (1.0 + apply(Op::Erf, {std::sqrt(0.5) * x})); }

/// As a hand-written backward has it.
Pattern tanh_gelu_backward() {
  const Pattern inner = kSlope + 3 * kSlope * kCubic * x * x;
  return (0.5 * x * (1.0 - gelu_tanh * gelu_tanh) * inner + 0.5 * (1.0 + gelu_tanh)) * kGradient;
}

Pattern rstd(const Pattern& variance) {
  return apply(Op::Power, {either({variance + kEps, variance})}, -0.5);
}

Pattern weighted(const Pattern& normalized) { return either({normalized * kWeight, normalized}); }

/// A sum may stand for the mean, as long as the factors make up for it.
Pattern rms_norm() {
  return weighted(x * rstd(apply(Op::Mean, {x * x}, kCount) * kScale) * kAlpha);
}

/// As F.normalize has it.
Pattern floored_rms_norm() {
  const Pattern length = apply(Op::AtLeast, {apply(Op::Norm, {x})}, kFloor);
  return weighted(x * apply(Op::Power, {length}, -1.0) * kAlpha);
}

bool has_unit_rms(const Match& match) {
  const double tolerance = match.result().dtype == ir::DType::F64 ? 1e-15 : 1e-7;
  return std::abs(match.number(kAlpha, 1) / std::sqrt(square_factor(match)) - 1) <= tolerance;
}

Pattern layer_norm() {
  const Pattern centred = x - mean(x);
  const Pattern scaled =
      weighted(centred * rstd(either({mean(centred * centred), apply(Op::Variance, {x})})));
  return either({scaled, scaled + kBias});
}

Pattern swiglu() {
  const Pattern silu = x * apply(Op::Sigmoid, {x});
  return either({apply(Op::Silu, {x}) * kUp, silu * kUp});
}

const Pattern low(kInput, Part::FirstHalf);
const Pattern high(kInput, Part::SecondHalf);
const Pattern even(kInput, Part::Even);
const Pattern odd(kInput, Part::Odd);
using Join = Pattern (*)(const Pattern&, const Pattern&);

Pattern rope_in_parts(const Pattern& a, const Pattern& b, Join join) {
  return join(a * kCos - b * kSin, b * kCos + a * kSin);
}

Pattern rope(const Pattern& a, const Pattern& b, Join join) {
  return either({x * kCos + join(-b, a) * kSin, rope_in_parts(a, b, join)});
}

Pattern attention() {
  const auto added = [](const Pattern& scores, const Pattern& biased) {
    return either({scores, biased, biased + kSecondMask});
  };
  const auto filled = [](const Pattern& scores) {
    return either({apply(Op::FillWhere, {scores, kHidden}, kFill),
                   apply(Op::FillUnless, {scores, kVisible}, kFill)});
  };
  const Pattern scaled = apply(Op::Matmul, {x, kKey}, kAlpha) * kScale;
  const Pattern plain = either({scaled, tanh(scaled) * kCap});
  const Pattern summed =
      added(plain, either({plain + kMask, apply(Op::AddMatmul, {kMask, x, kKey}, kAlpha)}));
  const Pattern scores =
      either({summed, filled(summed), added(filled(plain), filled(plain) + kMask)});
  const auto softmax = [](const Pattern& given) {
    return apply(Op::Softmax, {either({given, given - apply(Op::Maximum, {given})})});
  };
  const Pattern weights =
      either({softmax(scores), apply(Op::DropLast, {softmax(cat(summed, kSinks))})});
  const Pattern dropped = apply(Op::Dropout, {weights, kSeed, kOffset}, kDropoutP);
  return apply(Op::Matmul, {either({weights, dropped}), kValue});
}

}  // namespace

Ops signs_of(const Pattern& pattern, bool is_end) {
  if (pattern->kind == Kind::Operation) {
    const Op op = pattern->op;
    const bool multiplies = op == Op::Matmul || op == Op::AddMatmul;
    if (multiplies && !is_end) return 0;
    if (!multiplies && op != Op::Add && op != Op::Power && op != Op::DropLast && op != Op::AtLeast)
      return bit_of(op);
  }
  const bool is_choice = pattern->kind == Kind::Either;
  Ops signs = 0;
  for (const Pattern& child : pattern->children) {
    const Ops found = signs_of(child, is_end && is_choice);
    if (is_choice == (found == 0)) return found;
    signs |= found;
  }
  return signs;
}

Ops needs_of(const Pattern& pattern, bool is_end) {
  if (pattern->kind == Kind::Either) {
    Ops shared = ~Ops{0};
    for (const Pattern& choice : pattern->children) shared &= needs_of(choice, is_end);
    return shared;
  }
  Ops needs = 0;
  if (pattern->kind == Kind::Operation) {
    const Op op = pattern->op;
    if ((op == Op::Matmul || op == Op::AddMatmul) && !is_end) return 0;
    // A division may stand for the power, and a view is no step.
    if (op != Op::DropLast && (op != Op::Power || pattern->number != -1)) needs = bit_of(op);
  }
  const auto& children = pattern->children;
  if (pattern->kind == Kind::Product &&
      std::ranges::adjacent_find(children, std::not_equal_to()) != children.end())
    needs = bit_of(Op::Multiply);
  for (const Pattern& child : children) needs |= needs_of(child, false);
  return needs;
}

const std::vector<Spelling>& spellings() {
  static const auto& all = *new std::vector<Spelling>{
      {&kTanhGelu, tanh_gelu()},
      {&kErfGelu, erf_gelu()},
      {&kTanhGeluBackward, tanh_gelu_backward()},
      // Before rms_norm, which is its second half.
      {&kLayerNorm, layer_norm()},
      {&kRmsNorm, rms_norm(), has_unit_rms},
      {&kRmsNorm, floored_rms_norm(), has_unit_rms},
      {&kSwiglu, swiglu()},
      {&kRope, rope(low, high, cat)},
      {&kInterleavedRope, rope(even, odd, stack)},
      {&kOppositeRope, either({x * kCos + cat(high, -low) * kSin,
                               cat(low * kCos + high * kSin, high * kCos - low * kSin)})},
      {&kRegroupingRope, rope_in_parts(even, odd, cat)},
      {&kComplexRope, apply(Op::Rotate, {x, kCos})},
      {&kAttention, attention()},
  };
  return all;
}

bool may_end_any(Ops ancestry) {
  return std::ranges::any_of(spellings(),
                             [&](const Spelling& each) { return each.may_end(ancestry); });
}

}  // namespace raising

std::set<std::string> idioms() {
  std::set<std::string> names{raising::kMaskIdiom};
  for (const raising::Spelling& spelling : raising::spellings())
    names.insert(spelling.whole->idiom);
  return names;
}

}  // namespace wholeop::device
