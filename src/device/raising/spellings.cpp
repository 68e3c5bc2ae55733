// tests/raising/spellings.py checks each of these against its small ops.
#include "device/raising/spellings.h"

#include <cmath>
#include <numbers>

#include "device/device.h"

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
const Pattern gelu_tanh =
    tanh(either({kSlope * (x + kCubic * x * x * x), kSlope * x * (1.0 + kCubic * x * x)}));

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

Pattern rms_norm() { return weighted(x * rstd(mean(x * x))); }

Pattern layer_norm() {
  const Pattern centred = x - mean(x);
  const Pattern scaled =
      weighted(centred * rstd(either({mean(centred * centred), apply(Op::Variance, {x})})));
  return either({scaled, scaled + kBias});
}

Pattern swiglu() { return either({apply(Op::Silu, {x}) * kUp, x * apply(Op::Sigmoid, {x}) * kUp}); }

/// `join` puts two parts of the last dimension together again.
Pattern rope(Part first, Part second, Pattern (*join)(const Pattern&, const Pattern&)) {
  const Pattern a(kInput, first);
  const Pattern b(kInput, second);
  return either({x * kCos + join(-b, a) * kSin, join(a * kCos - b * kSin, b * kCos + a * kSin)});
}

Pattern attention() {
  const auto added = [](const Pattern& scores, const Pattern& biased) {
    return either({scores, biased, biased + kSecondMask});
  };
  const auto filled = [](const Pattern& scores) {
    return either({apply(Op::FillWhere, {scores, kHidden}, kFill),
                   apply(Op::FillUnless, {scores, kVisible}, kFill)});
  };
  const Pattern plain = apply(Op::Matmul, {x, kKey}, kAlpha) * kScale;
  const Pattern summed =
      added(plain, either({plain + kMask, apply(Op::AddMatmul, {kMask, x, kKey}, kAlpha)}));
  const Pattern scores =
      either({summed, filled(summed), added(filled(plain), filled(plain) + kMask)});
  const Pattern weights = apply(Op::Softmax, {scores});
  const Pattern dropped = apply(Op::Dropout, {weights, kSeed, kOffset}, kDropoutP);
  return apply(Op::Matmul, {either({weights, dropped}), kValue});
}

}  // namespace

const std::vector<Spelling>& spellings() {
  static const auto& all = *new std::vector<Spelling>{
      {&kTanhGelu, tanh_gelu()},
      {&kErfGelu, erf_gelu()},
      {&kTanhGeluBackward, tanh_gelu_backward()},
      // Before rms_norm, which is its second half.
      {&kLayerNorm, layer_norm()},
      {&kRmsNorm, rms_norm()},
      {&kSwiglu, swiglu()},
      {&kRope, rope(Part::FirstHalf, Part::SecondHalf, cat)},
      {&kInterleavedRope, rope(Part::Even, Part::Odd, stack)},
      {&kAttention, attention()},
  };
  return all;
}

}  // namespace raising

std::set<std::string> idioms() {
  std::set<std::string> names;
  for (const raising::Spelling& spelling : raising::spellings())
    names.insert(spelling.whole->idiom);
  return names;
}

}  // namespace wholeop::device
