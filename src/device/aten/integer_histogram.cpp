// histc of integers. The CPU refuses them and accelerators take them, so libraries that count the
// tokens of each expert pass integers on any device but the CPU.
#include <ATen/ops/histc.h>
#include <torch/library.h>

#include <cmath>

#include "device/backend/tensor.h"
#include "device/record/own_call.h"

namespace wholeop::device {
namespace {

at::Tensor histc(c10::DispatchKeySet keys, const at::Tensor& self, std::int64_t bins,
                 const at::Scalar& min, const at::Scalar& max) {
  const c10::DispatchKeySet below =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!is_ours(self) || !isIntegralType(self.scalar_type(), /*includeBool=*/false)) {
    return at::_ops::histc::redispatch(below, self, bins, min, max);
  }
  const auto is_small = [](double x) { return x == std::floor(x) && std::abs(x) < 0x1p31; };
  const double span = max.toDouble() - min.toDouble();
  if (bins > 0 && span > 0 && self.numel() > 0 && is_small(min.toDouble()) && is_small(span) &&
      is_small(span * static_cast<double>(bins))) {
    const at::Tensor counts = empty({bins}, self.scalar_type());
    record_own({.entry = "histc",
                .operands = {{"self", self}},
                .attributes = {{"bins", bins}, {"min", min.toLong()}, {"max", max.toLong()}},
                .results = {counts}});
    return counts;
  }
  return at::histc(self.to(at::kDouble), bins, min, max).to(self.scalar_type());
}

}  // namespace

// The device's own key holds the recorder, and this is the only one above it that is always on.
TORCH_LIBRARY_IMPL(aten, BackendSelect, library) { library.impl("histc", &histc); }

}  // namespace wholeop::device
