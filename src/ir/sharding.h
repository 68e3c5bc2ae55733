// How a tensor is split over a mesh of devices, and how Shardy spells that.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "ir/attribute.h"
#include "ir/types.h"

namespace wholeop::ir {

/// The devices are numbered in row-major order.
struct Mesh {
  std::vector<std::string> names;
  Shape sizes;

  /// Into how many parts these axes divide a dimension.
  [[nodiscard]] std::int64_t parts(const Dims& axes) const;
  /// The sets of devices that differ only along these axes.
  [[nodiscard]] std::vector<Dims> groups(const Dims& axes) const;
  auto operator<=>(const Mesh&) const = default;
};

struct Sharding {
  Mesh mesh;
  /// For each dimension, the axes that divide it, the outermost first. None has a size of 1.
  std::vector<Dims> axes;

  /// The type of one device's part.
  [[nodiscard]] Type local(Type whole) const;
  auto operator<=>(const Sharding&) const = default;
};

/// Equal shardings share one address for good. Null leaves the choice open.
using ShardingRef = const Sharding*;

ShardingRef intern(Sharding sharding);
/// A copy on each device.
ShardingRef replicated(const Mesh& mesh, std::int64_t rank);
bool is_split(ShardingRef sharding);

inline constexpr const char* kMeshSymbol = "mesh";
inline constexpr const char* kShardingConstraint = "sdy.sharding_constraint";

Attribute mesh_attribute(const Mesh& mesh);
Attribute sharding_attribute(ShardingRef sharding);
/// It leaves the other dimensions open.
Attribute whole_along_attribute(std::int64_t rank, const Dims& dims);
Attribute shardings_attribute(const std::vector<ShardingRef>& shardings);
Attribute all_axes_attribute(const Mesh& mesh);
/// `replica_groups`, from groups of one size.
Attribute groups_attribute(const std::vector<Dims>& groups);

}  // namespace wholeop::ir
