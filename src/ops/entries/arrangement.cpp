// Ops that make, join, pad or rearrange tensors.
#include <algorithm>
#include <iterator>
#include <stdexcept>

#include "ops/catalogue.h"
#include "ops/formulas/conversions.h"

namespace wholeop::ops {
namespace {

/// `x` placed in zeros of the result's shape, at `start` and every `step` along `dim`.
Value spread(const Context& op, Value x, std::int64_t dim, std::int64_t start, std::int64_t step) {
  if (x.elements() == 0) return op.constant(0.0);
  Dims low(x.rank(), 0);
  Dims high(x.rank(), 0);
  Dims interior(x.rank(), 0);
  low[dim] = start;
  interior[dim] = x.size(dim) > 1 ? step - 1 : 0;
  high[dim] = op.result().shape[dim] - start - (x.size(dim) - 1) * step - 1;
  return pad(x, 0, low, high, interior);
}

/// `x` with `update` at `start` and every `step` along `dim`.
Value overwritten(Value x, Value update, std::int64_t dim, std::int64_t start, std::int64_t step) {
  update = convert(update, x.dtype());
  if (update.elements() == 0) return x;
  Dims low(x.rank(), 0);
  low[dim] = start;
  if (step == 1 || update.size(dim) == 1) return update_slice(x, update, low);
  Dims high(x.rank(), 0);
  Dims interior(x.rank(), 0);
  interior[dim] = step - 1;
  high[dim] = x.size(dim) - start - (update.size(dim) - 1) * step - 1;
  const Value written = constant(*x.builder, {DType::Bool, update.shape()}, true);
  return select(pad(written, 0, low, high, interior), pad(update, 0, low, high, interior), x);
}

Value triangle(Context& op, const std::string& direction) {
  const Value x = op.raw("self");
  const ir::Type matrix{DType::I64, {x.size(-2), x.size(-1)}};
  const Value diagonals = iota(op.builder(), matrix, 1) - iota(op.builder(), matrix, 0);
  return select(compare(direction, diagonals, scalar_like(diagonals, op.integer("diagonal"))), x,
                0);
}

std::vector<Requirement> is_as_expected(Context& op) {
  return {{equal(op.raw("self"), op.raw("expected")), ""}};
}

}  // namespace

// Serves copies and fills: a result is broadcast to its type in any case.
WHOLEOP_PRIMITIVE(convert, .signature = "(self){} -> 1", .range = moved_range) {
  return cast(op.raw("self"), op.result().dtype);
}

// Data from the host, inside a recorded decomposition.
WHOLEOP_PRIMITIVE(literal, .signature = "(){bytes: string} -> 1") {
  return dense_constant(op.builder(), op.result(), op.text("bytes"));
}

// Eager computes in int64 or float64. Float32 scalars are each a sum of two parts.
WHOLEOP_PRIMITIVE(arange, .signature = "(start, step, start_rest?, step_rest?){} -> 1",
                  .range = stepped_range) {
  const Value index = iota(op.builder(), {op.raw("start").dtype(), {op.result().elements()}}, 0);
  const Value most = op.raw("start") + op.raw("step") * index;
  return op.has("start_rest") ? most + (op.raw("start_rest") + op.raw("step_rest") * index) : most;
}

// A value that an exported step has read, and that must be the same whenever it runs.
WHOLEOP_PRIMITIVE(guard, .signature = "(self, expected){} -> 1", .requirements = is_as_expected) {
  op.ignore({"expected"});
  return op.raw("self");
}

WHOLEOP_PRIMITIVE(cat, .complex = true, .any_dtype = true, .range = moved_range) {
  Values parts;
  for (const auto& [position, part] : op.list("tensors")) {
    if (part.elements() > 0) parts.push_back(convert(part, op.result().dtype));
  }
  const std::int64_t dim = wrap_dim(op.integer("dim"), op.result().rank());
  return parts.empty() ? op.constant(0.0) : concatenate(parts, dim);
}

WHOLEOP_PRIMITIVE(constant_pad_nd, .complex = true, .range = moved_range) {
  const Value x = op.raw("self");
  const Dims amounts = op.attribute("pad").integers();
  Dims low(x.rank(), 0);
  Dims high(x.rank(), 0);
  for (size_t i = 0; i < amounts.size() / 2; ++i) {
    low.at(x.rank() - 1 - i) = amounts[2 * i];
    high.at(x.rank() - 1 - i) = amounts[2 * i + 1];
  }
  return pad(x, convert(op.raw("value"), x.dtype()), low, high, Dims(x.rank(), 0));
}

WHOLEOP_PRIMITIVE(slice_backward, .complex = true, .any_dtype = true) {
  op.ignore({"input_sizes", "end"});
  const Value grad = op.raw("grad_output");
  const std::int64_t dim = wrap_dim(op.integer("dim"), grad.rank());
  const std::int64_t start = wrap_dim(op.integer("start"), op.result().shape[dim]);
  return spread(op, grad, dim, std::max<std::int64_t>(start, 0), op.integer("step"));
}

WHOLEOP_PRIMITIVE(select_backward, .complex = true, .any_dtype = true, .keeps_sizes = true) {
  Shape shape = op.attribute("input_sizes").integers();
  const std::int64_t dim = wrap_dim(op.integer("dim"), std::ssize(shape));
  const std::int64_t index = wrap_dim(op.integer("index"), shape[dim]);
  shape[dim] = 1;
  return spread(op, reshape(op.raw("grad_output"), shape), dim, index, 1);
}

WHOLEOP_COMPOSITE(slice_scatter, 1, .complex = true, .range = moved_range) {
  const Value x = op.raw("self");
  const std::int64_t dim = wrap_dim(op.integer("dim"), x.rank());
  const auto place = [&](const char* name, std::int64_t absent) {
    const std::int64_t given = op.has(name) ? wrap_dim(op.integer(name), x.size(dim)) : absent;
    return std::clamp<std::int64_t>(given, 0, x.size(dim));
  };
  const std::int64_t span = place("end", x.size(dim)) - place("start", 0);
  Shape slice = x.shape();
  slice[dim] = span > 0 ? (span - 1) / op.integer("step") + 1 : 0;
  if (op.raw("src").shape() != slice) throw std::invalid_argument("src does not fit the slice");
  return overwritten(x, op.raw("src"), dim, place("start", 0), op.integer("step"));
}

WHOLEOP_COMPOSITE(select_scatter, 1, .complex = true, .range = moved_range) {
  const Value x = op.raw("self");
  const std::int64_t dim = wrap_dim(op.integer("dim"), x.rank());
  Shape shape = x.shape();
  shape[dim] = 1;
  return overwritten(x, reshape(op.raw("src"), shape), dim,
                     wrap_dim(op.integer("index"), x.size(dim)), 1);
}

WHOLEOP_PRIMITIVE(flip, .complex = true, .keeps_sizes = true, .range = moved_range) {
  const Value x = op.raw("self");
  if (op.attribute("dims").integers().empty()) return x;
  return reverse(x, op.dims("dims", x));
}

WHOLEOP_COMPOSITE(repeat, 1, .complex = true, .any_dtype = true, .range = moved_range) {
  const Value x = op.raw("self");
  const Dims repeats = op.integers("repeats");
  Shape sizes(repeats.size() - x.rank(), 1);
  std::ranges::copy(x.shape(), std::back_inserter(sizes));
  Shape single;
  Shape repeated;
  for (size_t i = 0; i < sizes.size(); ++i) {
    single.insert(single.end(), {1, sizes[i]});
    repeated.insert(repeated.end(), {repeats[i], sizes[i]});
  }
  return broadcast_to(reshape(x, single), repeated);
}

WHOLEOP_COMPOSITE(tril, 1, .complex = true, .keeps_sizes = true) { return triangle(op, "LE"); }
WHOLEOP_COMPOSITE(triu, 1, .complex = true, .keeps_sizes = true) { return triangle(op, "GE"); }

}  // namespace wholeop::ops
