// Views, copies and counting. Most cost no more than a change of strides.
#include <ATen/ops/conj_physical.h>

#include <algorithm>
#include <new>
#include <utility>

#include "eager/dtypes.h"
#include "ops/catalogue.h"
#include "ops/layout.h"
#include "targets/cpu/interpreter/memory.h"
#include "targets/cpu/interpreter/step.h"
#include "targets/cpu/interpreter/views.h"

namespace wholeop::interpreter {
namespace {

const ir::Dims& strides_named(const ops::Call& call, const char* name) {
  return get(call.attributes, name).as<ir::DenseArray>().values;
}

std::int64_t integer_in(const Array& scalar) { return *scalar.as<std::int64_t>(); }

/// The shape without what these strides repeat.
ir::Shape distinct(ir::Shape shape, at::IntArrayRef strides) {
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (strides[dim] == 0) shape[dim] = std::min<std::int64_t>(shape[dim], 1);
  }
  return shape;
}

/// A view, and the storage that its strides count in.
struct View {
  View(const ops::Call& call, const ir::Type& type)
      : base(call.operands[0].type),
        type(type),
        base_strides(simplified(base.shape, strides_named(call, "base_strides"))),
        strides(simplified(type.shape, strides_named(call, "strides"))),
        has_offset(call.find("offset").has_value()) {}

  /// `storage` lies as `base_strides` say.
  [[nodiscard]] Array in(Array storage, const Arrays& operands) const {
    return {std::move(storage.memory), storage.data + offset(operands) * byte_width(type.dtype),
            strides};
  }

  /// For a storage that lies in another way.
  [[nodiscard]] std::optional<Placement> moved_to(const Array& storage,
                                                  const Arrays& operands) const {
    return moved({strides_of({.strides = strides}, type.shape), offset(operands)}, type.shape,
                 base.shape, strides_of({.strides = base_strides}, base.shape),
                 strides_of(storage, base.shape));
  }

  [[nodiscard]] std::int64_t offset(const Arrays& operands) const {
    return has_offset ? integer_in(operands.back()) : 0;
  }

  [[nodiscard]] ir::Dims base_order() const {
    return base_strides.empty() ? ir::Dims()
                                : ops::memory_order({base_strides.begin(), base_strides.end()});
  }

  const ir::Type& base;
  const ir::Type& type;
  Strides base_strides;
  Strides strides;
  bool has_offset;
};

Step read_view(const ops::Call& call) {
  const View view(call, call.result());
  const auto run = [view](Arrays& operands, Arrays& results, const Wishes&) {
    Array& base = operands[0];
    const bool is_same_type = view.base.dtype == view.type.dtype;
    if (base.strides != view.base_strides && is_same_type) {
      if (const std::optional<Placement> there = view.moved_to(base, operands)) {
        results.push_back({std::move(base.memory),
                           base.data + there->offset * byte_width(view.type.dtype),
                           simplified(view.type.shape, there->strides)});
        return;
      }
      arrange(base, view.base, view.base_strides);
      base.is_offered = true;
      results.push_back(view.in(base, operands));
      return;
    }
    arrange(base, view.base, view.base_strides);
    if (!is_same_type &&
        reinterpret_cast<std::uintptr_t>(base.data) % byte_width(view.type.dtype) != 0) {
      const Array misaligned = std::exchange(base, allocate(view.base, view.base_strides));
      copy(misaligned, base, view.base);
    }
    results.push_back(view.in(std::move(base), operands));
  };
  return {.run = run, .base_order = view.base_order()};
}

Step write_view(const ops::Call& call) {
  const View view(call, call.operands[1].type);
  if (view.type.dtype != view.base.dtype) return {};
  // Along a stride of 0, the first element is the one written.
  const ir::Type written{view.type.dtype, distinct(view.type.shape, view.strides)};
  const auto run = [view, written](Arrays& operands, Arrays& results, const Wishes&) {
    make_writable(operands[0], view.base, view.base_strides);
    Array target = view.in(operands[0], operands);
    for (Array* each : {&operands[1], &target})
      each->strides = simplified(written.shape, strides_of(*each, view.type.shape));
    copy(operands[1], target, written);
    results.push_back(std::move(operands[0]));
  };
  return {.run = run, .base_order = view.base_order()};
}

/// It converts each distinct element once.
Array cast(const Array& source, const ir::Type& from, ir::DType dtype) {
  const Strides strides = strides_of(source, from.shape);
  const ir::Type compact{from.dtype, distinct(from.shape, strides)};
  Array converted = array_of(
      tensor_of({source.memory, source.data, strides}, compact).to(eager::scalar_type_of(dtype)));
  converted.strides =
      simplified(from.shape, broadcast_strides(converted, compact.shape, from.shape));
  return converted;
}

Step convert(const ops::Call& call) {
  const ir::Type& from = call.operands[0].type;
  const ir::Type& to = call.result();
  const auto run = [&from, &to](Arrays& operands, Arrays& results, const Wishes&) {
    Array& result = results.emplace_back(
        from.dtype == to.dtype ? std::move(operands[0]) : cast(operands[0], from, to.dtype));
    result.number = nullptr;
    if (from.shape == to.shape) return;
    if (from.elements() == to.elements()) return arrange(result, {to.dtype, from.shape});
    // Nothing is filled, so a size that eager refuses at once would be worked through instead.
    constexpr std::int64_t kSurelyThere = 1U << 30U;
    if (bytes_of(to) > kSurelyThere && !can_allocate({static_cast<double>(bytes_of(to))}))
      throw std::bad_alloc();
    result.strides = simplified(to.shape, broadcast_strides(result, from.shape, to.shape));
  };
  return {.run = run,
          .kind = from.dtype == to.dtype || from.elements() == 1 ? Step::Kind::View
                                                                 : Step::Kind::Pointwise};
}

Step arange(const ops::Call& call) {
  if (call.result().dtype != ir::DType::I64) return {};
  return {[&type = call.result()](Arrays& operands, Arrays& results, const Wishes&) {
    auto* const numbers = results.emplace_back(allocate(type)).as<std::uint64_t>();
    const auto start = static_cast<std::uint64_t>(integer_in(operands[0]));
    const auto step = static_cast<std::uint64_t>(integer_in(operands[1]));
    for (std::int64_t i = 0, count = type.elements(); i < count; ++i) numbers[i] = start + step * i;
  }};
}

Step conjugate(const ops::Call& call) {
  return {[&type = call.result()](Arrays& operands, Arrays& results, const Wishes&) {
    results.push_back(array_of(at::conj_physical(tensor_of(operands[0], type))));
  }};
}

/// A larger copy is worth sharing among threads.
constexpr std::int64_t kMostElements = 1U << 15U;

Step small_cat(const ops::Call& call) {
  const ir::Type& type = call.result();
  const auto is_usual = [&](const ops::Operand& part) {
    return part.type.dtype == type.dtype && part.type.elements() > 0;
  };
  if (type.elements() > kMostElements || !std::ranges::all_of(call.operands, is_usual)) return {};
  const std::int64_t dim =
      ops::wrap_dim(get(call.attributes, "dim").as<std::int64_t>(), type.rank());
  const auto run = [&call, &type,
                    rows = ir::element_count({type.shape.begin(), type.shape.begin() + dim})](
                       Arrays& operands, Arrays& results, const Wishes&) {
    std::byte* target = results.emplace_back(allocate(type)).data;
    const std::int64_t stride = bytes_of(type) / rows;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      arrange(operands[i], call.operands[i].type);
      const std::int64_t width = bytes_of(call.operands[i].type) / rows;
      for (std::int64_t row = 0; row < rows; ++row)
        std::copy_n(operands[i].data + row * width, width, target + row * stride);
      target += width;
    }
  };
  return {.run = run, .kind = Step::Kind::Small};
}

Step small_roll(const ops::Call& call) {
  const ir::Type& type = call.result();
  const ir::Dims dims = get(call.attributes, "dims").integers();
  if (dims.size() != 1 || type.rank() == 0 || type.elements() == 0 ||
      type.elements() > kMostElements)
    return {};
  const auto dim = type.shape.begin() + ops::wrap_dim(dims[0], type.rank());
  const std::int64_t width = bytes_of(type) / ir::element_count({type.shape.begin(), dim});
  const std::int64_t shift = get(call.attributes, "shifts").integers().at(0) % *dim;
  const std::int64_t first = (*dim - shift) % *dim * (width / *dim);
  const auto run = [&type, width, first](Arrays& operands, Arrays& results, const Wishes&) {
    arrange(operands[0], type);
    std::byte* target = results.emplace_back(allocate(type)).data;
    const std::byte* const end = operands[0].data + bytes_of(type);
    for (const std::byte* row = operands[0].data; row < end; row += width)
      target = std::rotate_copy(row, row + first, row + width, target);
  };
  return {.run = run, .kind = Step::Kind::Small};
}

/// Calls run in the order of recording, so there is nothing to hold back.
Step barrier() {
  return {[](Arrays& operands, Arrays& results, const Wishes&) {
    for (Array& operand : operands) results.emplace_back(std::move(operand)).number = nullptr;
  }};
}

}  // namespace

Step moving_step(const ops::Call& call) {
  const std::string& name = call.entry->name;
  if (name == "read_view") return read_view(call);
  if (name == "write_view") return write_view(call);
  if (name == "convert") return convert(call);
  if (name == "cat") return small_cat(call);
  if (name == "roll") return small_roll(call);
  if (name == "arange") return arange(call);
  if (name == "optimization_barrier") return barrier();
  return name == "conjugate_view" ? conjugate(call) : Step();
}

}  // namespace wholeop::interpreter
