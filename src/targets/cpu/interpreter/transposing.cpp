#include "targets/cpu/interpreter/transposing.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "targets/cpu/interpreter/step.h"

namespace wholeop::interpreter {
namespace {

struct Dimension {
  std::int64_t size;
  std::int64_t from;
  std::int64_t to;
};

/// In the target's order from the fastest on, with neighbours joined where both arrays allow it.
std::vector<Dimension> dimensions_of(const Array& source, const Array& target,
                                     const ir::Shape& shape) {
  const Strides from = strides_of(source, shape);
  const Strides to = strides_of(target, shape);
  std::vector<Dimension> all;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1) all.push_back({shape[dim], from[dim], to[dim]});
  }
  std::ranges::sort(all, {}, &Dimension::to);
  std::vector<Dimension> joined;
  for (const Dimension& each : all) {
    Dimension* const last = joined.empty() ? nullptr : &joined.back();
    if (last != nullptr && each.from == last->from * last->size &&
        each.to == last->to * last->size) {
      last->size *= each.size;
    } else {
      joined.push_back(each);
    }
  }
  return joined;
}

constexpr std::int64_t kSide = 64;

/// The source is contiguous along `down`, and the target along `across`. Each is at most kSide.
template <typename Element>
void copy_block(const Element* source, Element* target, const Dimension& down,
                const Dimension& across) {
  // Rows that lie a power of two apart would displace each other before they are used up.
  std::array<Element, kSide*(kSide + 1)> block;
  for (std::int64_t column = 0; column < across.size; ++column)
    std::copy_n(source + column * across.from, down.size, block.data() + column * (kSide + 1));
  for (std::int64_t row = 0; row < down.size; ++row, target += down.to) {
#pragma GCC unroll 8
    for (std::int64_t column = 0; column < across.size; ++column)
      target[column] = block[column * (kSide + 1) + row];
  }
}

template <typename Element>
void copy_blocks(const Element* source, Element* target, const Dimension& down,
                 const Dimension& across, const std::vector<Dimension>& others) {
  const std::int64_t rows = (down.size + kSide - 1) / kSide;
  const std::int64_t columns = (across.size + kSide - 1) / kSide;
  std::int64_t count = rows * columns;
  for (const Dimension& each : others) count *= each.size;
  const std::int64_t grain =
      8 * kSide * kSide / (std::min(kSide, down.size) * std::min(kSide, across.size));
  const auto copy = [&](std::int64_t index) {
    const std::int64_t column = index % columns * kSide;
    const std::int64_t row = index / columns % rows * kSide;
    const Element* from = source + row + column * across.from;
    Element* to = target + row * down.to + column;
    index /= rows * columns;
    for (const Dimension& each : others) {
      from += index % each.size * each.from;
      to += index % each.size * each.to;
      index /= each.size;
    }
    copy_block(from, to, {std::min(kSide, down.size - row), 1, down.to},
               {std::min(kSide, across.size - column), across.from, 1});
  };
  for_each_chunk(count, grain, [&](std::int64_t begin, std::int64_t end) {
    for (auto index = begin; index < end; ++index) copy(index);
  });
}

}  // namespace

bool copy_transposed(const Array& source, const Array& target, const ir::Type& type) {
  const std::int64_t width = byte_width(type.dtype);
  if (width != 2 && width != 4) return false;
  std::vector<Dimension> others = dimensions_of(source, target, type.shape);
  const auto found = std::ranges::find(others, 1, &Dimension::from);
  if (found == others.end() || found == others.begin() || others[0].to != 1) return false;
  const Dimension across = others[0];
  const Dimension down = *found;
  // A target whose elements overlap must be written in ATen's order.
  std::int64_t span = 1;
  for (const Dimension& each : others) {
    if (each.to < span) return false;
    span = each.to * each.size;
  }
  if (std::min(across.size, down.size) < 8) return false;
  others.erase(found);
  others.erase(others.begin());
  if (width == 2) {
    copy_blocks(source.as<std::uint16_t>(), target.as<std::uint16_t>(), down, across, others);
  } else {
    copy_blocks(source.as<std::uint32_t>(), target.as<std::uint32_t>(), down, across, others);
  }
  return true;
}

}  // namespace wholeop::interpreter
