// Dropout and random fills.
#include <numbers>

#include "ops/catalogue.h"
#include "ops/formulas.h"
#include "ops/random_bits.h"

namespace wholeop::ops {
namespace {

// Normal takes two numbers for each element.
bool fits_counter(const Call& call) { return 2 * call.result().elements() <= kMostRandomElements; }

bool gives_floats_and_fits(const Call& call) { return gives_floats(call) && fits_counter(call); }

/// In [0, 1), with as many bits as the type holds exactly, up to 32.
Value unit_uniform(Context& op, const Shape& shape) {
  const Value bits = random_bits(op, shape);
  if (op.result().dtype == DType::F64) return convert(bits, DType::F64) * 0x1p-32;
  return convert(bits >> 8, DType::F32) * 0x1p-24;
}

}  // namespace

WHOLEOP_COMPOSITE(dropout, 1, .aten = {"native_dropout"}, .random = true,
                  .accepts = gives_floats_and_fits) {
  const Value x = op.tensor("input");
  const double given = op.number("p");
  const double p = !op.has("train") || op.flag("train") ? given : 0;
  const Value keep = random_mask(op, x.shape(), 1 - p);
  return {x * dropout_factor(op, keep, p), keep};
}

WHOLEOP_COMPOSITE(dropout_backward, 1, .aten = {"native_dropout_backward"},
                  .accepts = gives_floats) {
  return op.tensor("grad_output") * op.tensor("mask") * op.number("scale");
}

WHOLEOP_COMPOSITE(bernoulli, 1, .aten = {"bernoulli.p"}, .random = true, .accepts = fits_counter) {
  return random_mask(op, op.raw("self").shape(), op.number("p"));
}

WHOLEOP_COMPOSITE(uniform, 1, .random = true, .accepts = gives_floats_and_fits) {
  const double from = op.number("from");
  const double to = op.number("to");
  const Value unit = unit_uniform(op, op.raw("self").shape());
  const Value drawn = convert(from + (to - from) * unit, op.result().dtype);
  // Rounding can reach the excluded end.
  return select(drawn < to, drawn, from);
}

WHOLEOP_COMPOSITE(normal, 1, .aten = {"normal_functional"}, .random = true,
                  .accepts = gives_floats_and_fits) {
  const std::int64_t count = op.raw("self").elements();
  const Value unit = unit_uniform(op, {2 * count});
  const Value radius = sqrt(-2 * log(1 - slice(unit, {0}, {count}, {1})));
  const Value angle = 2 * std::numbers::pi * slice(unit, {count}, {2 * count}, {1});
  return op.number("mean") + op.number("std") * radius * unary("cosine", angle);
}

}  // namespace wholeop::ops
