// Dropout, and random numbers that are a formula of uniform ones.
#include <cmath>
#include <numbers>

#include "ops/catalogue.h"
#include "ops/formulas/common.h"
#include "ops/formulas/random_bits.h"
#include "ops/specification.h"
#include "ops/tidy.h"

namespace wholeop::ops {
namespace {

// Normal takes two numbers for each element.
bool fits_counter(const Call& call) { return 2 * call.result().elements() <= kMostRandomElements; }

bool gives_parts_that_fit(const Call& call) {
  if (!is_complex(call.result().dtype)) return gives_floats(call) && fits_counter(call);
  return 4 * call.result().elements() <= kMostRandomElements;
}

bool gives_floats_and_fits(const Call& call) { return gives_floats(call) && fits_counter(call); }

/// In [0, 1), with as many bits as the type holds exactly, up to 32.
Value unit_uniform(Context& op, const Shape& shape) {
  const Value bits = random_bits(op, shape);
  if (real_type(op.result().dtype) == DType::F64) return convert(bits, DType::F64) * 0x1p-32;
  return convert(bits >> 8, DType::F32) * 0x1p-24;
}

/// How many real numbers fill `self`.
std::int64_t part_count(Context& op) {
  return op.raw("self").elements() * (is_complex(op.result().dtype) ? 2 : 1);
}

/// The result from a vector of that many.
Value from_parts(const Context& op, Value parts) {
  if (!is_complex(op.result().dtype)) return parts;
  const std::int64_t count = op.result().elements();
  return complex(narrow(parts, 0, 0, count), narrow(parts, 0, count, count));
}

/// The result's shape, in float64 if that is needed to reach all of its values.
ir::Type drawn_type(const Context& op) {
  return {byte_width(op.result().dtype) == 8 ? DType::F64 : DType::F32, op.result().shape};
}

/// For the ops that take only their shape from `self`.
Value fill_uniform(Context& op) {
  op.ignore({"self"});
  return open_uniform(random_key(op), drawn_type(op));
}

Value shifted_normal(Context& op) {
  return op.tensor("mean") + op.tensor("std") * standard_normal(random_key(op), drawn_type(op));
}

std::vector<Requirement> has_a_spread(Context& op) {
  return {{op.raw("std") >= 0, "expected every element of std to be at least 0"}};
}

Value chances_of(Context& op) {
  const Value p = op.raw(op.has("p") ? "p" : "self");
  return convert(p, p.dtype() == DType::F64 ? DType::F64 : DType::F32);
}

Value coins(Context& op) {
  op.ignore({"self"});
  const Value p = chances_of(op);
  return open_uniform(random_key(op), {p.dtype(), op.result().shape}) < p;
}

std::vector<Requirement> has_chances(Context& op) {
  const Value p = chances_of(op);
  return {{(p >= 0) & (p <= 1), "expected every probability to be between 0 and 1"}};
}

[[maybe_unused]] const bool kAreTidy = tidy_from(2, {"dropout"});

}  // namespace

WHOLEOP_SPECIFY(dropout, R"(
Zeroes random elements, and scales the rest up.

chance = 1 - p if training else 1
mask = random_bits(seed, offset, shape(input)) < floor(chance * 2**32)
output = input * where(mask, 1 / chance if chance else 0, 0)

input: Floats.
seed, offset: Two i64 scalars that choose the random numbers.
p: The chance that an element is dropped.
training: If false, nothing is dropped.
-> output: What is left.
-> mask: True where an element was kept.

0 <= p <= 1
shape(output) == shape(mask) == shape(input)
)");
WHOLEOP_COMPOSITE(dropout, 2, .aten = {"native_dropout"}, .random = true, .mask = true,
                  .keeps_sizes = true, .accepts = gives_floats_and_fits) {
  const Value x = op.tensor("input");
  const double given = op.number("p");
  const double p = op.flag("training") ? given : 0;
  const Value keep = random_mask(op, x.shape(), 1 - p);
  return {x * dropout_factor(keep, p, widened(op.result().dtype)), keep};
}

WHOLEOP_SPECIFY(dropout_backward, R"(
The gradient of `dropout`.

grad_input = grad_output * mask * scale

scale: What the forward op multiplied by.
)");
WHOLEOP_COMPOSITE(dropout_backward, 1, .aten = {"native_dropout_backward"}, .accepts = gives_floats,
                  .splits = split_anywhere) {
  return op.tensor("grad_output") * op.tensor("mask") * op.number("scale");
}

WHOLEOP_COMPOSITE(bernoulli, 1, .aten = {"bernoulli.p"}, .random = true, .mask = true,
                  .keeps_sizes = true, .accepts = fits_counter) {
  return random_mask(op, op.raw("self").shape(), op.number("p"));
}

WHOLEOP_COMPOSITE(bernoulli_tensor, 1, .aten = {"bernoulli.Tensor"}, .random = true, .mask = true,
                  .accepts = fits_one_stream, .requirements = has_chances) {
  return coins(op);
}

WHOLEOP_COMPOSITE(bernoulli_self, 1, .aten = {"bernoulli"}, .random = true, .mask = true,
                  .accepts = fits_one_stream, .requirements = has_chances) {
  return coins(op);
}

WHOLEOP_COMPOSITE(uniform, 1, .random = true, .complex = true, .keeps_sizes = true,
                  .accepts = gives_parts_that_fit) {
  const double from = op.number("from");
  const double to = op.number("to");
  const Value unit = unit_uniform(op, {part_count(op)});
  const Value drawn = convert(from + (to - from) * unit, real_type(op.result().dtype));
  // Rounding can reach the excluded end.
  return from_parts(op, select(drawn < to, drawn, from));
}

WHOLEOP_COMPOSITE(normal, 1, .aten = {"normal_functional"}, .random = true, .complex = true,
                  .keeps_sizes = true, .accepts = gives_parts_that_fit) {
  const std::int64_t count = part_count(op);
  const Value unit = unit_uniform(op, {2 * count});
  const Value radius = sqrt(-2 * log(1 - narrow(unit, 0, 0, count)));
  const Value angle = 2 * std::numbers::pi * narrow(unit, 0, count, count);
  // The two parts of a complex number share its variance.
  const double spread =
      op.number("std") / (is_complex(op.result().dtype) ? std::numbers::sqrt2 : 1);
  return from_parts(op, op.number("mean") + spread * radius * cos(angle));
}

WHOLEOP_COMPOSITE(normal_tensor_mean, 1, .aten = {"normal.Tensor_float"}, .random = true,
                  .accepts = fits_one_stream) {
  return shifted_normal(op);
}

WHOLEOP_COMPOSITE(normal_tensor_std, 1, .aten = {"normal.float_Tensor"}, .random = true,
                  .accepts = fits_one_stream, .requirements = has_a_spread) {
  return shifted_normal(op);
}

WHOLEOP_COMPOSITE(normal_tensors, 1, .aten = {"normal.Tensor_Tensor"}, .random = true,
                  .accepts = fits_one_stream, .requirements = has_a_spread) {
  return shifted_normal(op);
}

WHOLEOP_COMPOSITE(log_normal, 1, .random = true, .accepts = fits_one_stream) {
  op.ignore({"self"});
  return exp(shifted_normal(op));
}

WHOLEOP_COMPOSITE(exponential, 1, .random = true, .keeps_sizes = true, .accepts = fits_one_stream) {
  return -log1p(-fill_uniform(op)) / op.number("lambd");
}

WHOLEOP_COMPOSITE(geometric, 1, .random = true, .accepts = fits_one_stream) {
  return ceil(log(fill_uniform(op)) / std::log1p(-op.number("p")));
}

WHOLEOP_COMPOSITE(cauchy, 1, .random = true, .accepts = fits_one_stream) {
  const Value angle = std::numbers::pi * fill_uniform(op);
  return op.number("median") - op.number("sigma") * cos(angle) / sin(angle);
}

WHOLEOP_COMPOSITE(rrelu, 1, .aten = {"rrelu_with_noise"}, .result_names = {"output", "noise"},
                  .updates = {"noise"}, .updates_if = "training", .random = true,
                  .accepts = fits_one_stream) {
  op.ignore({"noise", "seed", "offset"});
  const Value x = op.tensor("self");
  const double lower = op.number("lower");
  const double upper = op.number("upper");
  if (!op.flag("training")) return select(x > 0, x, x * ((lower + upper) / 2));
  const Value noise =
      convert(select(x <= 0, lower + (upper - lower) * fill_uniform(op), 1), op.result().dtype);
  return {x * convert(noise, x.dtype()), noise};
}

WHOLEOP_COMPOSITE(rrelu_backward, 1, .aten = {"rrelu_with_noise_backward"}) {
  op.ignore({"self", "noise", "self_is_result"});
  const Value grad = op.tensor("grad_output");
  const double slope = (op.number("lower") + op.number("upper")) / 2;
  if (op.flag("training")) return grad * op.tensor("noise");
  return select(op.tensor("self") > 0, grad, grad * slope);
}

}  // namespace wholeop::ops
