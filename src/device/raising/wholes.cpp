#include "device/raising/wholes.h"

#include <ATen/ops/_fused_rms_norm.h>
#include <ATen/ops/_fused_rms_norm_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/imag.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/real.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "device/backend/tensor.h"
#include "device/record/own_call.h"

namespace wholeop::device::raising {
namespace {

Tensors only_input(at::Tensor gradient) {
  Tensors found;
  found[kInput] = std::move(gradient);
  return found;
}

constexpr const char* kBroadcasts = "its tensors broadcast in a way that the composite does not";

/// No other tensor broadcasts the input.
bool keeps_shape(const Match& match) { return match.shape(kInput) == match.result().shape; }

template <Tensor kOther>
const char* needs_equal_shapes(const Match& match) {
  return keeps_shape(match) && match.shape(kOther) == match.shape(kInput) ? nullptr : kBroadcasts;
}

template <bool IsTanh>
Recorded gelu(const Match& /*match*/, const Tensors& given) {
  const std::string_view approximate = IsTanh ? "tanh" : "none";
  return {at::gelu(given[kInput], approximate),
          {given[kInput]},
          [=](const at::Tensor& gradient, const Saved& saved, const Wanted&) {
            return only_input(at::gelu_backward(gradient, saved[0], approximate));
          }};
}

Recorded gelu_backward(const Match& /*match*/, const Tensors& given) {
  return {at::gelu_backward(given[kGradient], given[kInput], "tanh")};
}

/// That overflows from 256 on, and the model then gives zeros. A composite has float32's range.
bool squares_in_float16(const Step* step) {
  const bool is_square =
      (step->op == Op::Power && step->number == 2) ||
      (step->op == Op::Multiply && step->operands[0].tensor.id == step->operands[1].tensor.id);
  return step->type().dtype == ir::DType::F16 &&
         (is_square || step->op == Op::Variance || step->op == Op::Norm);
}

/// Whether the numbers for each row meet the input as a column, and not along its rows.
bool has_columns(const Match& match) {
  const ir::Shape& input = match.shape(kInput);
  const auto is_fit = [&](const Use& use) {
    const Step* const source = step_of(use.tensor.id);
    const ir::Shape& shape = use.tensor.type().shape;
    return std::ranges::count(match.steps, source) == 0 || shape.size() == input.size();
  };
  return std::ranges::all_of(match.steps, [&](const Step* step) {
    return step->type().shape != input || std::ranges::all_of(step->operands, is_fit);
  });
}

const char* norm_objection(const Match& match) {
  const auto is_row = [&](Tensor name) {
    if (!match.has(name)) return true;
    const ir::Shape& shape = match.shape(name);
    return !shape.empty() && shape.back() == match.shape(kInput).back() &&
           ir::element_count(shape) == shape.back();
  };
  if (!keeps_shape(match) || !is_row(kWeight) || !is_row(kBias) || !has_columns(match))
    return kBroadcasts;
  if (match.number(kEps, 0) < 0 || match.number(kFloor, 1) < 1e-15)
    return "its eps is negative, or too small to square";
  return std::ranges::any_of(match.steps, squares_in_float16) ? "it squares in float16" : nullptr;
}

at::Tensor row(const at::Tensor& tensor) {
  return tensor.defined() && tensor.dim() != 1 ? tensor.reshape({-1}) : tensor;
}

std::optional<at::Tensor> if_any(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

/// As F.normalize, times the root of the width.
Recorded floored_rms_norm(const Match& match, const Tensors& given) {
  const at::Tensor& input = given[kInput];
  const at::Tensor weight = row(given[kWeight]);
  const ir::Attributes shared{
      {"normalized_shape", ir::List{input.size(-1)}},
      {"min_rms", match.number(kFloor, 0) / std::sqrt(square_factor(match))}};
  ir::Shape column = input.sizes().vec();
  column.back() = 1;
  const at::Tensor output = at::empty_like(input);
  const at::Tensor rstd = empty(column, c10::promoteTypes(input.scalar_type(), at::kFloat));
  OwnCall forward{"rms_norm", {{"input", input}, {"weight", weight}}, shared, {output, rstd}};
  forward.attributes.push_back({"eps", 0.0});
  record_own(forward);
  return {output,
          {input, rstd, weight},
          [shared](const at::Tensor& gradient, const Saved& saved, const Wanted& wanted) {
            Tensors found;
            if (wanted[kInput]) found[kInput] = at::empty_like(saved[0]);
            if (wanted[kWeight]) found[kWeight] = at::empty_like(saved[2]);
            const OwnCall backward{"rms_norm_backward",
                                   {{"grad_output", gradient},
                                    {"input", saved[0]},
                                    {"rstd", saved[1]},
                                    {"weight", saved[2]}},
                                   shared,
                                   {found[kInput], found[kWeight]}};
            record_own(backward);
            return found;
          }};
}

Recorded rms_norm(const Match& match, const Tensors& given) {
  if (match.numbers[kFloor]) return floored_rms_norm(match, given);
  const std::int64_t width = given[kInput].size(-1);
  const at::Tensor weight = row(given[kWeight]);
  auto [output, rstd] = at::_fused_rms_norm(given[kInput], width, if_any(weight),
                                            match.number(kEps, 0) / square_factor(match));
  return {std::move(output),
          {given[kInput], rstd, weight},
          [=](const at::Tensor& gradient, const Saved& saved, const Wanted& wanted) {
            Tensors found;
            std::tie(found[kInput], found[kWeight]) =
                at::_fused_rms_norm_backward(gradient, saved[0], width, saved[1], if_any(saved[2]),
                                             {wanted[kInput], wanted[kWeight]});
            return found;
          }};
}

Recorded layer_norm(const Match& match, const Tensors& given) {
  const std::int64_t width = given[kInput].size(-1);
  const at::Tensor weight = row(given[kWeight]);
  const at::Tensor bias = row(given[kBias]);
  auto [output, mean, rstd] = at::native_layer_norm(given[kInput], width, if_any(weight),
                                                    if_any(bias), match.number(kEps, 0));
  return {std::move(output),
          {given[kInput], mean, rstd, weight, bias},
          [=](const at::Tensor& gradient, const Saved& saved, const Wanted& wanted) {
            Tensors found;
            std::tie(found[kInput], found[kWeight], found[kBias]) = at::native_layer_norm_backward(
                gradient, saved[0], width, saved[1], saved[2], if_any(saved[3]), if_any(saved[4]),
                {wanted[kInput], wanted[kWeight], wanted[kBias]});
            return found;
          }};
}

Recorded swiglu(const Match& /*match*/, const Tensors& given) {
  const at::Tensor output = at::empty_like(given[kInput]);
  record_own({"swiglu", {{"gate", given[kInput]}, {"up", given[kUp]}}, {}, {output}});
  return {output,
          {given[kInput], given[kUp]},
          [](const at::Tensor& gradient, const Saved& saved, const Wanted&) {
            Tensors found;
            found[kInput] = at::empty_like(saved[0]);
            found[kUp] = at::empty_like(saved[1]);
            record_own({"swiglu_backward",
                        {{"grad_output", gradient}, {"gate", saved[0]}, {"up", saved[1]}},
                        {},
                        {found[kInput], found[kUp]}});
            return found;
          }};
}

const char* rope_objection(const Match& match) {
  // The tables are as wide as the op that multiplies by them.
  ir::Shape frame = match.shape(kInput);
  if (ir::element_count(frame) != match.result().elements() || match[kCos].frame.empty())
    return kBroadcasts;
  frame.back() = match[kCos].frame.back();
  const auto is_table = [&](Tensor table) {
    const ir::Shape& shape = match.shape(table);
    return match[table].frame == frame && !shape.empty() && shape.back() == frame.back();
  };
  return is_table(kCos) && (!match.has(kSin) || is_table(kSin)) ? nullptr : kBroadcasts;
}

template <bool IsInterleaved>
at::Tensor turned(const char* entry, const char* name, const at::Tensor& input,
                  const Saved& tables) {
  const at::Tensor result = at::empty_like(input);
  record_own({entry,
              {{name, input}, {"cos", tables[0]}, {"sin", tables[1]}},
              {{"interleaved", IsInterleaved}},
              {result}});
  return result;
}

template <bool IsInterleaved>
Recorded rope(const Match& /*match*/, const Tensors& given) {
  Saved tables{given[kCos], given[kSin]};
  for (at::Tensor& table : tables) {
    if (table.size(-1) == given[kInput].size(-1)) continue;
    table = IsInterleaved ? at::stack({table, table}, -1).flatten(-2) : at::cat({table, table}, -1);
  }
  return {
      turned<IsInterleaved>("rope", "self", given[kInput], tables), tables,
      [](const at::Tensor& gradient, const Saved& saved, const Wanted&) {
        return only_input(turned<IsInterleaved>("rope_backward", "grad_output", gradient, saved));
      }};
}

Recorded opposite_rope(const Match& match, const Tensors& given) {
  Tensors turned_back = given;
  turned_back[kSin] = given[kSin].neg();
  return rope<false>(match, turned_back);
}

/// Transposes the last dimension, seen as a matrix of this shape.
at::Tensor regrouped(const at::Tensor& tensor, at::IntArrayRef shape) {
  return tensor.unflatten(-1, shape).transpose(-1, -2).flatten(-2);
}

Recorded regrouping_rope(const Match& match, const Tensors& given) {
  Tensors in_halves = given;
  in_halves[kInput] = regrouped(given[kInput], {-1, 2});
  Recorded made = rope<false>(match, in_halves);
  made.backward = [inner = made.backward](const at::Tensor& gradient, const Saved& saved,
                                          const Wanted& wanted) {
    return only_input(regrouped(inner(gradient, saved, wanted)[kInput], {2, -1}));
  };
  return made;
}

Recorded complex_rope(const Match& match, const Tensors& given) {
  const auto in_pairs = [](const at::Tensor& x) { return at::view_as_real(x).flatten(-2); };
  const auto joined = [](const at::Tensor& x) {
    return at::view_as_complex(x.contiguous().unflatten(-1, {-1, 2}));
  };
  Tensors floats;
  floats[kInput] = in_pairs(given[kInput]);
  floats[kCos] = at::real(given[kCos]);
  floats[kSin] = at::imag(given[kCos]);
  Recorded made = rope<true>(match, floats);
  made.output = joined(made.output);
  made.backward = [=, inner = made.backward](const at::Tensor& gradient, const Saved& saved,
                                             const Wanted& wanted) {
    return only_input(joined(inner(in_pairs(gradient), saved, wanted)[kInput]));
  };
  return made;
}

ir::DType dtype_of(const Match& match, Tensor name) { return match[name].tensor.type().dtype; }

}  // namespace

const char* objection_to(const Whole& whole, const Match& match) {
  const auto is_unfit = [&](Tensor name) {
    return match.has(name) && !is_float(real_type(dtype_of(match, name)));
  };
  if (std::ranges::any_of(kData, is_unfit) ||
      std::ranges::any_of(std::array{kMask, kSecondMask, kSinks}, is_unfit))
    return "one of its tensors does not hold floats";
  // The composite rounds once, so a cast to less precision than it keeps anyway is part of the
  // model.
  const ir::DType input = dtype_of(match, kInput);
  const bool keeps_precision = std::ranges::all_of(match.steps, [&](const Step* step) {
    const ir::DType dtype = step->type().dtype;
    return dtype == input || dtype == match.result().dtype ||
           (is_float(dtype) && dtype >= widened(input));
  });
  return keeps_precision ? whole.objection(match)
                         : "it casts to less precision than its input and its result have";
}

double square_factor(const Match& match) {
  const ir::Shape& shape = match.shape(kInput);
  return match.numbers[kFloor] ? static_cast<double>(shape.back())
                               : match.number(kCount, 1) * match.number(kScale, 1);
}

const Whole kErfGelu{"gelu", needs_equal_shapes<kInput>, gelu<false>};
const Whole kTanhGelu{"gelu", needs_equal_shapes<kInput>, gelu<true>};
const Whole kTanhGeluBackward{"gelu", needs_equal_shapes<kGradient>, gelu_backward};
const Whole kRmsNorm{"rms_norm", norm_objection, rms_norm};
const Whole kLayerNorm{"layer_norm", norm_objection, layer_norm};
const Whole kSwiglu{"swiglu", needs_equal_shapes<kUp>, swiglu};
const Whole kRope{"rope", rope_objection, rope<false>};
const Whole kInterleavedRope{"rope", rope_objection, rope<true>};
const Whole kOppositeRope{"rope", rope_objection, opposite_rope};
const Whole kRegroupingRope{"rope", rope_objection, regrouping_rope};
const Whole kComplexRope{"rope", rope_objection, complex_rope};

}  // namespace wholeop::device::raising
