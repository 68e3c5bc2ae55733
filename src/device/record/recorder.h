// The kernel behind every op that has a catalogue entry: it plans the call, and records it.
#pragma once

#include <ATen/core/boxing/OperatorKernel.h>

#include <memory>
#include <mutex>
#include <string>

#include "device/record/plan.h"
#include "ir/byte_key.h"
#include "trace/layout.h"

namespace wholeop::device {

enum class Variant : std::uint8_t { Functional, InPlace, Out };

/// What an op that is recorded without the dispatcher keeps of its plan.
struct Planned {
  /// Null if the op has to be called after all.
  ops::CallRef call;
  trace::Layout result;
};

/// The plans of one functional overload, which its variants share.
class PlanCache {
 public:
  PlanCache(const ops::Entry& entry, const c10::OperatorHandle& op) : binding_(entry, op) {}

  std::shared_ptr<const Plan> plan_for(Arguments arguments);
  void set_in_place(const c10::OperatorHandle& op) { binding_.in_place = op; }
  [[nodiscard]] const Binding& binding() const { return binding_; }

 private:
  Binding binding_;
  std::mutex mutex_;
  ir::KeyMap<std::shared_ptr<const Plan>> plans_;
};

class Recorder final : public c10::OperatorKernel {
 public:
  Recorder(const c10::OperatorHandle& op, std::shared_ptr<PlanCache> plans, Variant variant);

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack);

 private:
  std::shared_ptr<PlanCache> plans_;
  Variant variant_;
  std::size_t arguments_;
  std::size_t returns_;
  bool takes_subscript_;
};

}  // namespace wholeop::device
