// Calls that are the same but for their sizes, which compare alike. For an entry that
// `keeps_sizes`, the results of one tell those of all, so that a new shape needs no trial and no
// lowering.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "device/record/ranks.h"

namespace wholeop::device {

class SizeClass {
 public:
  using Results = std::vector<std::optional<Plan::Result>>;

  SizeClass(const Binding& binding, Arguments arguments);

  /// Whether a call of this class has been planned.
  [[nodiscard]] bool is_known() const { return first_ != nullptr; }
  /// Those of this call, if they follow from that one's.
  [[nodiscard]] std::optional<Results> results() const;
  void remember(const Results& results) const;

  struct First;

 private:
  const Binding& binding_;
  Ranks ranks_;
  std::string key_;
  std::shared_ptr<const First> first_;
};

}  // namespace wholeop::device
