// Each grouped product as one launch. Its tiles are assigned to groups on the device, so nothing is
// read.
#include <algorithm>
#include <cmath>

#include "ops/formulas/experts.h"
#include "targets/cuda/kernel.h"
#include "targets/cuda/tiles/program.h"

namespace wholeop::cuda {
namespace {

/// The rows and the columns of a tile of the result.
constexpr std::int64_t kTile = 128;
constexpr std::int64_t kTermsAtOnce = 64;

constexpr std::string_view kOnlyHalves = "the kernel takes only bfloat16 and float16";

std::string_view objection_to_sizes(std::initializer_list<ir::Shape> matrices,
                                    std::int64_t groups) {
  for (const ir::Shape& shape : matrices) {
    const std::int64_t down = shape.at(shape.size() - 2) + kTile;
    const std::int64_t across = shape.back() + kTile;
    if (down * across > Launch::kFarthest ||
        tiles_in(std::max(down, across), kTile) + groups > Launch::kMostPoints)
      return "a matrix is too large for the kernel's 32-bit indices";
  }
  return "";
}

std::string_view objection(const ops::Call& call) {
  if (!call.find("offs")) return "with no offsets it is XLA's own batched product";
  const ir::Type& a = call.type("self");
  const ir::Type& b = call.type("mat2");
  if (a.rank() < 2 || b.rank() < 2 || a.rank() + b.rank() > 5 || call.type("offs").rank() != 1)
    return "the shapes are not those of a grouped product";
  if (!is_half(a.dtype) || b.dtype != a.dtype || call.result().dtype != a.dtype) return kOnlyHalves;
  return objection_to_sizes({a.shape, b.shape, call.result().shape}, call.type("offs").shape[0]);
}

/// A matrix or a stack of them, and whether it is a view of its own transpose.
struct Matrix {
  Value value;
  bool is_transposed;

  [[nodiscard]] Matrix flipped() const {
    Dims order = ir::dims_between(0, value.rank());
    std::swap(order[value.rank() - 2], order[value.rank() - 1]);
    return {transpose(value, order), !is_transposed};
  }
  /// XLA cancels the two transposes.
  [[nodiscard]] Value stored() const { return is_transposed ? flipped().value : value; }
};

/// Where each group ends, read as the end of a slice of `size`.
Value ends_of(Value offsets, std::int64_t size) {
  const Value given = convert(offsets, DType::I32);
  const Value all = scalar_like(given, size);
  return minimum(maximum(select(given < 0, given + all, given), 0), all);
}

Value starts_of(Value ends) { return pad(ends, 0, {1}, {-1}, {0}); }

Value table_of(Values columns) {
  for (Value& column : columns) column = reshape(column, {column.size(0), 1});
  return concatenate(columns, 1);
}

/// Each point of its grid computes one tile of `a @ b`. The first dimension counts the columns.
class Product : public TileProgram {
 public:
  Product(const Matrix& a, const Matrix& b, Value table, const Shape& shape)
      : TileProgram("wholeop_grouped_mm"),
        left_{reads(a.stored()), a.is_transposed},
        right_{reads(b.stored()), b.is_transposed},
        table_(reads(table)),
        result_(writes({a.value.dtype(), shape})),
        columns_(place(0) * integer(kTile), kTile) {}

  Value entry(Value row, std::int64_t column) { return table_.load({row, integer(column)}); }

  /// `terms` gives the span of each of the `steps`. A stack is indexed by `group`.
  void compute(const Span& rows, Value steps, const std::function<Span(Value)>& terms,
               Value group) {
    const Values sums =
        repeat(integer(0), steps, {zeros({kTile, kTile})}, [&](Value i, const Values& now) {
          return Values{add_product(now[0], left_.load(group, rows, terms(i)),
                                    right_.load(group, terms(i), columns_))};
        });
    result_.store(in(result_, group, rows.down(), columns_.across()), sums[0]);
  }

  Value run(std::int64_t down, std::int64_t groups) {
    // Three tiles of each operand fit the shared memory of every card since Ampere.
    return launch({{tiles_in(result_.type.shape.back(), kTile), down, groups}, 8, 3})[0];
  }

 private:
  static std::vector<Span> in(const Array& array, Value group, const Span& a, const Span& b) {
    return array.type.rank() == 3 ? std::vector<Span>{group, a, b} : std::vector{a, b};
  }

  struct Operand {
    [[nodiscard]] Value load(Value group, const Span& rows, const Span& columns) const {
      if (!is_transposed) return array.load(in(array, group, rows.down(), columns.across()));
      return transpose(array.load(in(array, group, columns.down(), rows.across())), {1, 0});
    }

    Array array;
    bool is_transposed;
  };

  Operand left_;
  Operand right_;
  Array table_;
  Array result_;
  Span columns_;
};

/// The rows of no group are one more group with no terms, so that they become zeros.
Value by_rows(Value offsets, const Matrix& a, const Matrix& stack) {
  const std::int64_t rows = a.value.size(0);
  const std::int64_t groups = offsets.size(0);
  // A later group takes the rows that an earlier one claims too.
  const Value own = reverse(cumulative("minimum", reverse(ends_of(offsets, rows), {0}), 0), {0});
  const Value ends = pad(own, static_cast<double>(rows), {0}, {1}, {0});
  const Value starts = starts_of(ends);
  const Value counts = (ends - starts + (kTile - 1)) / kTile;
  const Value last_tiles = cumulative("add", counts, 0);

  const std::int64_t most = tiles_in(rows, kTile) + groups;
  const Value tile = iota(*offsets.builder, {DType::I32, {most}}, 0);
  const Value is_past = reshape(tile, {most, 1}) >= narrow(last_tiles, 0, 0, groups);
  const Value group = sum(convert(is_past, DType::I32), {1});
  const auto of_group = [&](Value x) { return gather(x, {0}, {group}); };
  const Value first_row = of_group(starts) + (tile - of_group(last_tiles - counts)) * kTile;
  const Value last_group = scalar_like(group, groups - 1);
  const Value all_steps = scalar_like(group, tiles_in(a.value.size(1), kTermsAtOnce));
  const Value end = of_group(ends);
  const Value steps = select((group <= last_group) & (first_row < end), all_steps, 0);

  Product p(a, stack, table_of({minimum(first_row, end), end, steps, minimum(group, last_group)}),
            {rows, stack.value.size(2)});
  const Value row = p.place(1);
  p.compute(
      {p.entry(row, 0), kTile, p.entry(row, 1)}, p.entry(row, 2),
      [](Value i) { return Span(i * kTermsAtOnce, kTermsAtOnce); }, p.entry(row, 3));
  return p.run(most, 1);
}

Value by_terms(Value offsets, const Matrix& a, const Matrix& b) {
  const Value ends = ends_of(offsets, a.value.size(1));
  Product p(a, b, table_of({starts_of(ends), ends}),
            {offsets.size(0), a.value.size(0), b.value.size(1)});
  const Value group = p.place(2);
  const Value first = p.entry(group, 0);
  const Value end = p.entry(group, 1);
  p.compute(
      {p.place(1) * kTile, kTile}, (end - first + (kTermsAtOnce - 1)) / kTermsAtOnce,
      [&](Value i) { return Span(first + i * kTermsAtOnce, kTermsAtOnce, end); }, group);
  return p.run(tiles_in(a.value.size(0), kTile), offsets.size(0));
}

Values emit(ops::Context& op, const ir::Signature& signature) {
  const auto matrix = [&](const char* name) {
    const Value x = op.raw(name);
    const size_t place = op.call().index_of(name);
    return Matrix{x, place < signature.placements.size() &&
                         signature.placements[place].strides.at(x.rank() - 2) == 1};
  };
  const Matrix a = matrix("self");
  const Matrix b = matrix("mat2");
  const Value offsets = op.raw("offs");
  if (b.value.rank() == 3) return {by_rows(offsets, a, b)};
  if (a.value.rank() == 3) return {transpose(by_rows(offsets, b.flipped(), a.flipped()), {1, 0})};
  return {by_terms(offsets, a, b)};
}

/// The groups are uneven, the second is empty, and the last few rows belong to none.
Values sample(const ops::Call& call, Value key) {
  const ir::Type& a = call.type("self");
  const ir::Type& b = call.type("mat2");
  const ir::Type& offsets = call.type("offs");
  const auto size =
      static_cast<double>(b.rank() == 3 ? a.shape[0] : b.shape[a.rank() == 3 ? 1 : 0]);
  const Value group = iota(*key.builder, {DType::F32, offsets.shape}, 0);
  const Value shares = select(equal(group, 1), 0, abs(noise(key, 0, group.type())) + 0.1);
  const Value ends = cumulative("add", shares, 0) * (0.97 * size) / sum(shares, {0});
  // Sums that are taken in another order may decrease.
  return {noise(key, 1, a), noise(key, 2, b) * 0.125,
          cumulative("maximum", convert(ends, offsets.dtype), 0)};
}

std::string_view experts_objection(const ops::Call& call) {
  const ir::Type& up = call.type("up_weight");
  const ir::DType dtype = call.type("input").dtype;
  if (!is_half(dtype) || up.dtype != dtype || call.type("down_weight").dtype != dtype)
    return kOnlyHalves;
  const std::int64_t rows = call.type("indices").elements();
  return objection_to_sizes({up.shape, {rows, up.shape.at(1)}, {rows, up.shape.at(2)}},
                            up.shape[0]);
}

constexpr ops::GroupedProducts kLaunches{
    [](Value offsets, Value a, Value stack, bool is_transposed) {
      const Matrix given{stack, false};
      return by_rows(offsets, {a, false}, is_transposed ? given.flipped() : given);
    },
    [](Value offsets, Value a, Value b) {
      return by_terms(offsets, Matrix{a, false}.flipped(), {b, false});
    }};

template <Values (*kFormula)(ops::Context&, const ops::GroupedProducts&)>
Values emit_experts(ops::Context& op, const ir::Signature& /*signature*/) {
  return kFormula(op, kLaunches);
}

/// The experts are chosen unevenly, and some choices name none.
Values sample_experts(const ops::Call& call, Value key) {
  const auto experts = static_cast<double>(call.type("up_weight").shape[0]);
  Values operands;
  for (const auto& operand : call.operands) {
    const ir::Type& type = operand.type;
    Value x = noise(key, std::ssize(operands), {DType::F32, type.shape});
    if (operand.name == "indices") x = abs(x) * (experts / 2);
    if (operand.name.ends_with("_weight")) x = x / std::sqrt(static_cast<double>(type.shape[2]));
    operands.push_back(convert(x, type.dtype));
  }
  return operands;
}

}  // namespace

const Definition kGroupedProduct{objection, emit, sample};
const Definition kExperts{experts_objection, emit_experts<ops::experts>, sample_experts};
const Definition kExpertsBackward{experts_objection, emit_experts<ops::experts_backward>,
                                  sample_experts};

}  // namespace wholeop::cuda
