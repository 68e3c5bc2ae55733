#include "ir/sharding.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "ir/stablehlo.h"

namespace wholeop::ir {
namespace {

template <typename Range, typename Spell>
std::string listed(const Range& items, const Spell& spell) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ", ").append(spell(item));
  return text;
}

std::string axes_text(const Mesh& mesh, const Dims& axes) {
  return '{' + listed(axes, [&](std::int64_t axis) { return quote(mesh.names[axis]); }) + '}';
}

std::string sharding_text(ShardingRef sharding) {
  const auto spell = [&](const Dims& axes) { return axes_text(sharding->mesh, axes); };
  return std::string("<@") + kMeshSymbol + ", [" + listed(sharding->axes, spell) + "]>";
}

Dims all_axes(const Mesh& mesh) { return dims_between(0, std::ssize(mesh.sizes)); }

}  // namespace

std::int64_t Mesh::parts(const Dims& axes) const { return element_count(pick(sizes, axes)); }

std::vector<Dims> Mesh::groups(const Dims& axes) const {
  const Dims strides = row_major_strides(sizes);
  std::map<std::int64_t, Dims> by_first;
  for (std::int64_t device = 0; device < element_count(sizes); ++device) {
    std::int64_t first = device;
    for (const std::int64_t axis : axes)
      first -= device / strides[axis] % sizes[axis] * strides[axis];
    by_first[first].push_back(device);
  }
  std::vector<Dims> found;
  found.reserve(by_first.size());
  for (auto& [first, group] : by_first) found.push_back(std::move(group));
  return found;
}

Type Sharding::local(Type whole) const {
  for (size_t dim = 0; dim < axes.size(); ++dim) whole.shape[dim] /= mesh.parts(axes[dim]);
  return whole;
}

ShardingRef intern(Sharding sharding) {
  static auto& known = *new std::set<Sharding>;
  for (Dims& axes : sharding.axes)
    std::erase_if(axes, [&](std::int64_t axis) { return sharding.mesh.sizes.at(axis) == 1; });
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  return &*known.insert(std::move(sharding)).first;
}

ShardingRef replicated(const Mesh& mesh, std::int64_t rank) {
  return intern({mesh, std::vector<Dims>(rank)});
}

bool is_split(ShardingRef sharding) {
  return sharding != nullptr && !std::ranges::all_of(sharding->axes, &Dims::empty);
}

Attribute mesh_attribute(const Mesh& mesh) {
  const auto spell = [&](std::int64_t axis) {
    return quote(mesh.names[axis]) + '=' + std::to_string(mesh.sizes[axis]);
  };
  return Verbatim{"#sdy.mesh<[" + listed(all_axes(mesh), spell) + "]>"};
}

Attribute sharding_attribute(ShardingRef sharding) {
  return Verbatim{"#sdy.sharding" + sharding_text(sharding)};
}

Attribute whole_along_attribute(std::int64_t rank, const Dims& dims) {
  const auto spell = [&](std::int64_t dim) {
    return std::ranges::count(dims, dim) > 0 ? "{}" : "{?}";
  };
  return Verbatim{std::string("#sdy.sharding<@") + kMeshSymbol + ", [" +
                  listed(dims_between(0, rank), spell) + "]>"};
}

Attribute shardings_attribute(const std::vector<ShardingRef>& shardings) {
  return Verbatim{"#sdy.sharding_per_value<[" + listed(shardings, sharding_text) + "]>"};
}

Attribute all_axes_attribute(const Mesh& mesh) {
  return Verbatim{"#sdy<manual_axes" + axes_text(mesh, all_axes(mesh)) + '>'};
}

Attribute groups_attribute(const std::vector<Dims>& groups) {
  const auto spell = [](const Dims& group) { return '[' + join(group) + ']'; };
  const Type type{DType::I64, {std::ssize(groups), std::ssize(groups.at(0))}};
  return Verbatim{"dense<[" + listed(groups, spell) + "]> : " + to_string(type)};
}

}  // namespace wholeop::ir
