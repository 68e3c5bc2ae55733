// Along which dimensions a composite may run on shards, each alone.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ir/builder.h"
#include "ops/call.h"

namespace wholeop::ops {

/// Each dimension of each tensor has a factor, or is `kWhole`. The dimensions of one factor are
/// split alike. A result that lacks a split factor is the sum of what the shards give.
struct Splits {
  static constexpr std::int64_t kWhole = -1;

  std::vector<ir::Dims> operands;
  std::vector<ir::Dims> results;
  /// If set, this emits the call in a sharded program, with the composite in a form that splits.
  ir::Values (*emit)(ir::Builder&, const Call&, const ir::Values& operands) = nullptr;
};

/// What the entry says, or with no such trait, that nothing may be split.
Splits splits_of(const Call& call);

/// The tensors broadcast together. Those of their dimensions that are not listed, counted from the
/// end as -1, -2 and so on, may be split.
Splits split_all_but(const Call& call, const ir::Dims& whole);
inline Splits split_anywhere(const Call& call) { return split_all_but(call, {}); }
/// The same, with the last `count` whole.
Splits split_rows(const Call& call, std::int64_t count);

/// A letter for each of a tensor's first dimensions, or after a `~` its last. Equal letters are one
/// factor, and `.` or no letter is whole. Operands go by name, and results by place.
Splits split_by_letters(const Call& call,
                        const std::map<std::string_view, std::string_view>& operands,
                        const std::vector<std::string_view>& results);

}  // namespace wholeop::ops
