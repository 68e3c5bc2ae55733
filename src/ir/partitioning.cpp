#include "ir/partitioning.h"

#include "ir/stablehlo.h"

namespace wholeop::ir {
namespace {

Value highest(Value bits) {
  const auto width = static_cast<std::uint64_t>(8 * byte_width(bits.dtype()));
  return scalar_like(bits, static_cast<std::int64_t>((std::uint64_t{1} << (width - 1)) - 1));
}

/// Turns the order of the negative ones around. It is its own inverse.
Value mirrored(Value bits) { return select(bits < 0, bits ^ highest(bits), bits); }

}  // namespace

Value whole_along(Value x, const Dims& dims) {
  if (x.builder->mesh() == nullptr || dims.empty()) return x;
  return x.builder->emit(kShardingConstraint, {x}, x.type(),
                         {{"sharding", whole_along_attribute(x.rank(), dims)}});
}

Value evenly_split(Value x) {
  const Mesh* const mesh = x.builder->mesh();
  Dims uneven;
  for (std::int64_t dim = 0; mesh != nullptr && dim < x.rank(); ++dim) {
    if (x.size(dim) % element_count(mesh->sizes) != 0) uneven.push_back(dim);
  }
  return whole_along(x, uneven);
}

bool drops_nan(const std::string& combiner, DType dtype) {
  return is_float(dtype) && (combiner == "maximum" || combiner == "minimum");
}

Value to_keys(Value x, const std::string& combiner) {
  const Value bits = bitcast(x, bits_of(x.dtype()));
  // Both ends of the integers come back as NaN.
  const Value winner = combiner == "maximum" ? highest(bits) : ~highest(bits);
  return select(is_nan(x), winner, mirrored(bits));
}

Value from_keys(Value keys, DType dtype) { return bitcast(mirrored(keys), dtype); }

DType bits_of(DType dtype) {
  if (!is_float(dtype)) return dtype;
  if (is_half(dtype)) return DType::I16;
  return dtype == DType::F32 ? DType::I32 : DType::I64;
}

}  // namespace wholeop::ir
