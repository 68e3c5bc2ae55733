// The composites that idioms become, each with its backward twin.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "device/raising/match.h"

namespace wholeop::device::raising {

/// By a pattern's names. Those that it lacks are undefined.
using Tensors = std::array<at::Tensor, kTensorCount>;
using Wanted = std::array<bool, kTensorCount>;
using Saved = std::vector<at::Tensor>;

/// The gradient has the shape and the dtype of the output. Autograd casts those that this gives,
/// and sums them over broadcast dimensions.
using Backward = std::function<Tensors(const at::Tensor& gradient, const Saved&, const Wanted&)>;

struct Recorded {
  /// It has the elements of the idiom's result, in any shape and float dtype.
  at::Tensor output;
  Saved saved;
  /// Where this is null, or leaves a wanted gradient undefined, the small ops give the gradients.
  Backward backward;
};

struct Whole {
  /// As the `raising` option names it.
  const char* idiom;
  /// Why the composite cannot stand for the match, or null.
  const char* (*objection)(const Match&);
  /// Runs below autograd. Floats but masks come in one dtype.
  Recorded (*record)(const Match&, const Tensors&);
  /// Whether the small ops may reshape what lies between them.
  bool allows_reshapes = false;
};

/// The operands of arithmetic, as against masks and the generator's state.
inline constexpr std::array kData{kInput, kGradient, kWeight, kBias, kUp, kCos, kSin, kKey, kValue};

/// The whole's own, or one that holds for all.
const char* objection_to(const Whole& whole, const Match& match);

/// What a norm's mean square has been multiplied by.
double square_factor(const Match& match);

extern const Whole kErfGelu;
extern const Whole kTanhGelu;
extern const Whole kTanhGeluBackward;
extern const Whole kRmsNorm;
extern const Whole kLayerNorm;
extern const Whole kSwiglu;
/// With tables of the input's width, or of half of it.
extern const Whole kRope;
extern const Whole kInterleavedRope;
/// It turns the other way.
extern const Whole kOppositeRope;
/// It takes neighbours as pairs, and gives them in halves.
extern const Whole kRegroupingRope;
/// It multiplies pairs, as complex numbers, by one table.
extern const Whole kComplexRope;
extern const Whole kAttention;

}  // namespace wholeop::device::raising
