// Random integers, permutations and choices among categories.
#include <algorithm>
#include <bit>
#include <limits>
#include <stdexcept>

#include "ir/control.h"
#include "ops/catalogue.h"
#include "ops/formulas/floats.h"
#include "ops/formulas/lookup.h"
#include "ops/formulas/ordering.h"
#include "ops/formulas/random_bits.h"

namespace wholeop::ops {
namespace {

using Limits = std::numeric_limits<std::int64_t>;

/// The number of bits in which the dtype holds a magnitude exactly, up to 63.
std::uint64_t exact_bits(DType dtype) {
  switch (dtype) {
    case DType::Bool:
      return 1;
    case DType::BF16:
      return 8;
    case DType::F16:
      return 11;
    case DType::F32:
      return 24;
    case DType::F64:
      return 53;
    default:
      return std::min<std::int64_t>(8 * byte_width(dtype) - (is_unsigned(dtype) ? 0 : 1), 63);
  }
}

/// The gap between the floats around `number`, or 1.
std::uint64_t spacing_at(std::int64_t number, DType dtype) {
  const auto bits = static_cast<std::uint64_t>(number);
  const auto width = static_cast<std::uint64_t>(std::bit_width(number < 0 ? -bits : bits));
  return is_float(dtype) && width > exact_bits(dtype) ? 1ULL << (width - exact_bits(dtype)) : 1;
}

/// Both ends are included, and are values of the dtype, so that rounding stays between them.
IndexRange drawn_range(const Call& call) {
  const DType dtype = call.result().dtype;
  const ir::Attribute* from = ir::find(call.attributes, "from");
  const ir::Attribute* to = ir::find(call.attributes, "to");
  const std::int64_t first = from != nullptr ? from->as<std::int64_t>() : 0;
  auto last = static_cast<std::int64_t>((1ULL << exact_bits(dtype)) - (is_float(dtype) ? 0 : 1));
  if (to != nullptr) {
    last = to->as<std::int64_t>() - 1;
  } else if (first == Limits::min()) {
    last = Limits::max();
  }
  const std::uint64_t low_gap = spacing_at(first, dtype);
  IndexRange range;
  range.add(
      static_cast<std::int64_t>((static_cast<std::uint64_t>(first) + low_gap - 1) & -low_gap));
  range.add(static_cast<std::int64_t>(static_cast<std::uint64_t>(last) & -spacing_at(last, dtype)));
  if (range.lowest < first) throw std::logic_error("the dtype has no value in the range");
  if (range.lowest < 0) range.add(std::min<std::int64_t>(range.highest, -1));
  return range;
}

Value random_integers(Context& op) {
  op.ignore({"self", "from", "to"});
  const IndexRange range = drawn_range(op.call());
  Value words = random_words(random_key(op), op.result().shape);
  // A count of 0 stands for 2^64.
  const auto count = static_cast<std::int64_t>(static_cast<std::uint64_t>(range.highest) -
                                               static_cast<std::uint64_t>(range.lowest) + 1);
  if (count != 0) words = binary("remainder", words, scalar_like(words, count));
  return bitcast(words + scalar_like(words, range.lowest), DType::I64);
}

std::optional<IndexRange> integer_range(const Call& call, const IndexRanges& /*operands*/) {
  if (call.result().dtype != DType::I64 && ir::find(call.attributes, "to") == nullptr) {
    return std::nullopt;  // The full range of 64 bits wraps.
  }
  return drawn_range(call);
}

std::optional<IndexRange> permutation_range(const Call& call, const IndexRanges& /*operands*/) {
  return IndexRange{.lowest = 0, .highest = call.result().elements() - 1};
}

std::optional<IndexRange> category_range(const Call& call, const IndexRanges& /*operands*/) {
  return IndexRange{.lowest = 0, .highest = call.type("self").shape.back() - 1};
}

std::vector<Requirement> has_a_distribution(Context& op) {
  const Value p = op.raw("self");
  return {{(p >= 0) & (p < floats::kInfinity),
           "probability tensor contains either `inf`, `nan` or element < 0"},
          {reduce("or", not_equal(p, 0), {p.rank() - 1}),
           "invalid multinomial distribution (sum of probabilities <= 0)"}};
}

bool categories_fit(const Call& call) {
  // Eager refuses more.
  constexpr std::int64_t kMostCategories = 1U << 24U;
  const ir::Type& weights = call.type("self");
  return fits_one_stream(call) && weights.elements() <= kMostRandomElements &&
         weights.shape.back() <= kMostCategories;
}

}  // namespace

WHOLEOP_COMPOSITE(randint, 1, .aten = {"random.from"}, .random = true, .accepts = fits_one_stream,
                  .range = integer_range) {
  return random_integers(op);
}

WHOLEOP_COMPOSITE(randint_below, 1, .aten = {"random.to"}, .random = true,
                  .accepts = fits_one_stream, .range = integer_range) {
  return random_integers(op);
}

WHOLEOP_COMPOSITE(randint_any, 1, .aten = {"random"}, .random = true, .accepts = fits_one_stream) {
  return random_integers(op);
}

WHOLEOP_COMPOSITE(randperm, 1, .aten = {"randperm", "randperm.generator"}, .random = true,
                  .accepts = fits_one_stream, .range = permutation_range) {
  op.ignore({"dtype"});
  // Two words make a key, since not every backend can sort 64 bits.
  const Value key = random_key(op);
  const Value high = random_bits(split_key(key, 0), {op.integer("n")});
  const Value low = random_bits(split_key(key, 1), high.shape());
  return ir::sort({high, low, places_along(high, 0)}, 0, [](const Values& a, const Values& b) {
    return (a[0] < b[0]) | (equal(a[0], b[0]) & (a[1] < b[1]));
  })[2];
}

WHOLEOP_COMPOSITE(multinomial, 1, .random = true, .accepts = categories_fit,
                  .requirements = has_a_distribution, .range = category_range) {
  const Value given = op.raw("self");
  const std::int64_t dim = given.rank() - 1;
  const std::int64_t count = op.integer("num_samples");
  const Value key = random_key(op);
  if (!op.flag("replacement") && count > 1) {
    // The categories race with exponential waits. Logarithms keep a tiny weight above a zero one.
    const Value p = convert(given, widened(given.dtype()));
    const Value wait = -log1p(-open_uniform(key, p.type()));
    return leading_places({log(p) - log(wait), dim}, count, true);
  }
  // The rounding of a parallel sum could give a category without weight a step of its own.
  const Value p = convert(given, DType::F64);
  const Value totals = cumulative("maximum", select(p > 0, cumulative("add", p, dim), 0), dim);
  const Value drawn =
      open_uniform(key, {DType::F64, op.result().shape}) * narrow(totals, dim, p.size(dim) - 1, 1);
  const Value places = bisect(totals, drawn, [](Value total, Value mark) { return total < mark; });
  return minimum(places, scalar_like(places, p.size(dim) - 1));
}

}  // namespace wholeop::ops
