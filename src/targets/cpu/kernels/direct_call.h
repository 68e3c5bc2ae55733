// Runs a built-in kernel with no XLA.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "ir/attribute.h"
#include "targets/cpu/kernels/definition.h"
#include "targets/cpu/kernels/timing.h"

namespace wholeop::kernels {

struct Workers {
  std::int64_t count;
  /// Calls `work` on up to that many threads at once, and returns when all have.
  void (*run)(std::int64_t count, const std::function<void()>& work);
};

/// One use of a kernel, ready to be run many times.
class Direct {
 public:
  /// `config` is that of the custom call, and must outlive this.
  explicit Direct(const ir::Attributes& config);

  void operator()(std::span<const Output> operands, std::span<const Output> results,
                  Workers workers);

 private:
  class Call;
  /// The config's entries of one kind, without the prefix that tells the kind.
  using Entries = std::vector<std::pair<std::string_view, const ir::Attribute*>>;

  Account& account_;
  /// Of the variant that was active when it last ran.
  const Definitions* definitions_ = nullptr;
  const Definition* definition_ = nullptr;
  Entries operands_;
  Entries results_;
  Entries others_;
};

}  // namespace wholeop::kernels
