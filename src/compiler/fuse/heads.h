// Turns the statistics of one linear layer's logits, and their gradients, into fused calls.
#pragma once

#include <optional>
#include <vector>

#include "compiler/fuse/additions.h"
#include "compiler/fuse/statistics.h"

namespace wholeop::compiler {

/// One call of linear_cross_entropy or linear_kl_div.
struct Head {
  Logits logits;
  Logits teacher;
  /// The one that decides the target and the loss, if any does.
  const Statistic* leader = nullptr;
  std::vector<const Statistic*> statistics;
  std::vector<const Term*> terms;
};

/// As few as can take them all. Nothing if some rows are not those of a view.
std::optional<std::vector<Head>> heads_for(Reader& reader, const std::vector<Statistic>& statistics,
                                           const std::vector<Term>& terms);

/// The places of the first results of both entries.
enum HeadResult : std::uint8_t { kLoss, kGradInput, kGradWeight, kGradBias };

/// Replaces the nodes that take the statistics, and gives the layer's gradients that are `wanted`.
/// With `is_split`, the two come from separate calls.
std::map<HeadResult, std::size_t> add_head(Additions& added, const Reader& reader, const Head& head,
                                           const std::vector<HeadResult>& wanted, bool is_split);

}  // namespace wholeop::compiler
