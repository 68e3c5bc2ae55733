// Records calls into a Body, in place of the pending graph. The caller holds the Lock throughout.
#pragma once

#include <memory>
#include <vector>

#include "ops/body.h"
#include "trace/value.h"

namespace wholeop::trace {

/// While one exists, nothing runs and nothing is uploaded. They nest.
class Capture {
 public:
  Capture();
  ~Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  /// The innermost, or null.
  static Capture* current();

  /// Stands for the next operand of the call.
  ValueRef add_operand(const ir::Type& type);
  /// Stands for data from the host, which the body will hold.
  ValueRef add_literal(const ir::Type& type, const void* data);

  /// Throws if a result depends on anything but the operands and the literals.
  [[nodiscard]] std::shared_ptr<const ops::Body> finish(const std::vector<ValueRef>& results) const;

 private:
  Capture* outer_;
  std::int64_t depth_;
  std::vector<ValueRef> operands_;
  std::vector<std::pair<ValueRef, std::string>> literals_;
};

}  // namespace wholeop::trace
