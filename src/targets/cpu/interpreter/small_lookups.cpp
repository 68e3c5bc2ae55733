// Lookups and their gradients, of so few elements that setting up an ATen op takes longer.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <utility>

#include "ops/catalogue.h"
#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

/// Of those that are taken one by one, and of those that are taken in rows.
constexpr std::int64_t kMostSingles = 1024;
constexpr std::int64_t kMostInRows = 1U << 15U;

std::int64_t dim_of(const ops::Call& call, std::int64_t rank) {
  return ops::wrap_dim(get(call.attributes, "dim").as<std::int64_t>(), rank);
}

/// The second operand holds places in a dimension of this size. What ATen makes of others is kept.
Step with_places(const ops::Call& call, std::int64_t size, Step::Run own) {
  const ir::Type& type = call.operands[1].type;
  const Step aten = original_step(call);
  if (!aten.run || type.dtype != ir::DType::I64 || type.elements() == 0) return {};
  const auto run = [&type, size, own = std::move(own), otherwise = aten.run](
                       Arrays& operands, Arrays& results, const Wishes& wishes) {
    arrange(operands[1], type);
    const auto [lowest, highest] =
        std::ranges::minmax(std::span(operands[1].as<std::int64_t>(), type.elements()));
    (lowest >= 0 && highest < size ? own : otherwise)(operands, results, wishes);
  };
  return {.run = run, .kind = Step::Kind::Small};
}

/// Calls `visit` with each element of `listed`, which lies as the index does, and with the element
/// of `table` that the index names for it.
void for_each_pair(const ops::Call& call, const Array& table, const Array& index,
                   const Array& listed, const ir::Shape& listed_shape, const auto& visit) {
  const ir::Shape& shape = call.operands[1].type.shape;
  std::array strides{strides_of(table, call.operands[0].type.shape),
                     strides_of(listed, listed_shape)};
  const std::int64_t step = std::exchange(strides[0][dim_of(call, std::ssize(shape))], 0);
  const std::int64_t* place = index.as<std::int64_t>();
  for_each_row(shape, strides, [&](const auto& offsets) {
    for (std::int64_t i = 0; i < shape.back(); ++i) {
      visit(listed.as<float>()[offsets[1] + i * strides[1].back()],
            table.as<float>()[offsets[0] + i * strides[0].back() + *place++ * step]);
    }
  });
}

Step along(const ops::Call& call, Step::Run own) {
  const ir::Type& table = call.operands[0].type;
  const ir::Type& index = call.operands[1].type;
  if (table.dtype != ir::DType::F32 || table.rank() == 0 || index.rank() != table.rank() ||
      index.elements() > kMostSingles)
    return {};
  return with_places(call, table.shape[dim_of(call, table.rank())], std::move(own));
}

Step gather(const ops::Call& call) {
  return along(call, [&call](Arrays& operands, Arrays& results, const Wishes&) {
    for_each_pair(call, operands[0], operands[1], results.emplace_back(allocate(call.result())),
                  call.result().shape, [](float& picked, float given) { picked = given; });
  });
}

Step scatter_add(const ops::Call& call) {
  if (call.operands[2].type.rank() != call.result().rank()) return {};
  return along(call, [&call](Arrays& operands, Arrays& results, const Wishes&) {
    make_writable(operands[0], call.result());
    for_each_pair(call, operands[0], operands[1], operands[2], call.operands[2].type.shape,
                  [](float added, float& sum) { sum += added; });
    results.push_back(std::move(operands[0]));
  });
}

Step embedding(const ops::Call& call) {
  const ir::Type& table = call.operands[0].type;
  const ir::Type& type = call.result();
  if (table.rank() != 2 || type.elements() == 0 || type.elements() > kMostInRows) return {};
  const auto run = [&call, &table](Arrays& operands, Arrays& results, const Wishes&) {
    const Strides strides = strides_of(operands[0], table.shape);
    const ir::Type row{table.dtype, {table.shape[1]}};
    Array source{.strides = simplified(row.shape, {strides[1]})};
    Array target{.data = results.emplace_back(allocate(call.result())).data};
    for (const std::int64_t place :
         std::span(operands[1].as<std::int64_t>(), call.operands[1].type.elements())) {
      source.data = operands[0].data + place * strides[0] * byte_width(table.dtype);
      copy(source, target, row);
      target.data += bytes_of(row);
    }
  };
  return with_places(call, table.shape[0], run);
}

Step select_backward(const ops::Call& call) {
  const ir::Type& type = call.result();
  const ir::Type& part = call.operands[0].type;
  if (type.elements() == 0 || type.elements() > kMostInRows || part.dtype != type.dtype) return {};
  const std::int64_t dim = dim_of(call, type.rank());
  ir::Shape shape = type.shape;
  Strides strides = strides_of({}, shape);
  const std::int64_t offset =
      ops::wrap_dim(get(call.attributes, "index").as<std::int64_t>(), shape[dim]) * strides[dim];
  shape.erase(shape.begin() + dim);
  strides.erase(strides.begin() + dim);
  if (shape != part.shape) return {};
  const auto run = [&type, &part, offset, strides = simplified(shape, strides)](
                       Arrays& operands, Arrays& results, const Wishes&) {
    std::byte* const data = results.emplace_back(allocate(type)).data;
    std::memset(data, 0, bytes_of(type));
    copy(operands[0], {.data = data + offset * byte_width(type.dtype), .strides = strides}, part);
  };
  return {.run = run, .kind = Step::Kind::Small};
}

}  // namespace

Step small_lookup_step(const ops::Call& call) {
  const std::string& name = call.entry->name;
  if (name == "gather") return gather(call);
  if (name == "scatter_add") return scatter_add(call);
  if (name == "embedding") return embedding(call);
  return name == "select_backward" ? select_backward(call) : Step();
}

}  // namespace wholeop::interpreter
