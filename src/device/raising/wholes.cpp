#include "device/raising/wholes.h"

#include <ATen/ops/_fused_rms_norm.h>
#include <ATen/ops/_fused_rms_norm_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <tuple>

#include "device/record/own_call.h"

namespace wholeop::device::raising {
namespace {

Tensors only_input(at::Tensor gradient) {
  Tensors found;
  found[kInput] = std::move(gradient);
  return found;
}

/// No other tensor broadcasts the input.
bool keeps_shape(const Match& match) { return match.shape(kInput) == match.result().shape; }

template <Tensor kOther>
bool has_equal_shapes(const Match& match) {
  return keeps_shape(match) && match.shape(kOther) == match.shape(kInput);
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
  return step->type().dtype == ir::DType::F16 && (is_square || step->op == Op::Variance);
}

bool is_norm(const Match& match) {
  const auto is_row = [&](Tensor name) {
    if (!match.has(name)) return true;
    const ir::Shape& shape = match.shape(name);
    return !shape.empty() && shape.back() == match.shape(kInput).back() &&
           ir::element_count(shape) == shape.back();
  };
  return keeps_shape(match) && is_row(kWeight) && is_row(kBias) && match.number(kEps, 0) >= 0 &&
         std::ranges::none_of(match.steps, squares_in_float16);
}

at::Tensor row(const at::Tensor& tensor) {
  return tensor.defined() && tensor.dim() != 1 ? tensor.reshape({-1}) : tensor;
}

std::optional<at::Tensor> if_any(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

Recorded rms_norm(const Match& match, const Tensors& given) {
  const std::int64_t width = given[kInput].size(-1);
  const at::Tensor weight = row(given[kWeight]);
  auto [output, rstd] =
      at::_fused_rms_norm(given[kInput], width, if_any(weight), match.number(kEps, 0));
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

bool is_rope(const Match& match) {
  // The tables are as wide as the op that multiplies by them.
  ir::Shape frame = match.shape(kInput);
  if (ir::element_count(frame) != match.result().elements() || match[kCos].frame.empty())
    return false;
  frame.back() = match[kCos].frame.back();
  return std::ranges::all_of(std::array{kCos, kSin}, [&](Tensor table) {
    const ir::Shape& shape = match.shape(table);
    return match[table].frame == frame && !shape.empty() && shape.back() == frame.back();
  });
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

}  // namespace

const Whole kErfGelu{"gelu", keeps_shape, gelu<false>};
const Whole kTanhGelu{"gelu", keeps_shape, gelu<true>};
const Whole kTanhGeluBackward{"gelu", has_equal_shapes<kGradient>, gelu_backward};
const Whole kRmsNorm{"rms_norm", is_norm, rms_norm};
const Whole kLayerNorm{"layer_norm", is_norm, layer_norm};
const Whole kSwiglu{"swiglu", has_equal_shapes<kUp>, swiglu};
const Whole kRope{"rope", is_rope, rope<false>};
const Whole kInterleavedRope{"rope", is_rope, rope<true>};
const Whole kRegroupingRope{"rope", is_rope, regrouping_rope};

}  // namespace wholeop::device::raising
