// The ops that PyTorch builds its factories and conversions from: copy_, fill_, zero_ and arange.
#include <ATen/Dispatch.h>
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <cmath>

#include "device/backend/tensor.h"
#include "device/backend/transfer.h"
#include "device/record/arguments.h"
#include "device/record/pacing.h"
#include "ops/catalogue.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

/// Whether the tensor is its whole storage, as bytes in order.
bool is_raw_storage(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kByte && tensor.dim() == 1 && !tensor.is_neg() && locked([&] {
           return layout_of(tensor).covers(static_cast<std::int64_t>(tensor.storage().nbytes()));
         });
}

/// Copying a storage, as deepcopy does, shares its value in the dtype and layout that it has.
bool copy_storage(const at::Tensor& self, const at::Tensor& source) {
  if (!is_raw_storage(self) || !is_raw_storage(source) || self.numel() != source.numel())
    return false;
  return locked([&] {
    const trace::Storage& from = storage_of(source.storage());
    if (!from.value() || !from.layout().covers(from.bytes())) return false;
    storage_of(self.storage()).write(from.layout(), from.value());
    return true;
  });
}

at::Tensor& copy(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  if (!is_ours(self)) {
    copy_to_host(self, source);
    return self;
  }
  if (!is_ours(source)) {
    copy_from_host(self, source);
    return self;
  }
  if (copy_storage(self, source)) return self;
  at::assert_no_internal_overlap(self);
  at::assert_no_partial_overlap(self, source);
  TORCH_CHECK(at::is_expandable_to(source.sizes(), self.sizes()), "copy_: a tensor of shape ",
              source.sizes(), " cannot be broadcast to the shape ", self.sizes());
  if (self.numel() > 0) {
    locked([&] {
      before_write(self, &source);
      write(self, read(source));
    });
  }
  return self;
}

at::Tensor& fill_with_scalar(at::Tensor& self, const at::Scalar& value) {
  // Eager's own fill rejects a value that overflows the dtype, but is less strict for one element.
  const at::TensorOptions options = at::dtype(self.scalar_type());
  if (self.numel() > 1 && at::isReducedFloatingType(self.scalar_type()))
    at::empty({2}, options).fill_(value);
  const at::Tensor element = at::empty({}, options).fill_(value);
  locked([&] {
    before_write(self);
    const ir::DType dtype = dtype_of(self.scalar_type());
    write(self, self.is_complex() || self.scalar_type() == at::kUInt64
                    ? trace::upload(type_of(element), element.const_data_ptr())
                    : scalar_value(element.item(), scalar_dtype(dtype, dtype)));
    note_known(self, element);
  });
  return self;
}

at::Tensor& fill_with_tensor(at::Tensor& self, const at::Tensor& value) {
  TORCH_CHECK(value.dim() == 0, "fill_ only supports 0-dimension value tensor but got tensor with ",
              value.dim(), " dimensions.");
  if (!is_ours(self)) return self.fill_(to_host(value));
  if (!is_ours(value)) return fill_with_scalar(self, value.item());
  const at::Tensor element = value.to(self.scalar_type());
  locked([&] {
    before_write(self, &element);
    write(self, read(element));
  });
  return self;
}

at::Tensor& zero(at::Tensor& self) {
  locked([&] {
    before_write(self);
    write(self, trace::zeros(type_of(self)));
  });
  return self;
}

bool is_exact_in_int64(const at::Scalar& start, const at::Scalar& end) {
  return std::abs(start.toDouble()) < 0x1p53 && std::abs(end.toDouble()) < 0x1p53;
}

/// Its first 12 bits, whose product with a small index float32 holds exactly.
double leading_part(double number) {
  int exponent = 0;
  const double fraction = std::frexp(number, &exponent);
  return std::ldexp(std::trunc(std::ldexp(fraction, 12)), exponent - 12);
}

at::Tensor& arange(const at::Scalar& start, const at::Scalar& end, const at::Scalar& step,
                   at::Tensor& out) {
  const std::int64_t size = AT_DISPATCH_ALL_TYPES_AND2(
      at::kHalf, at::kBFloat16, out.scalar_type(), "arange",
      [&] { return at::native::compute_arange_size<scalar_t>(start, end, step); });
  if (out.numel() != size) at::native::resize_output(out, {size});

  ops::Call call{.entry = &ops::entry("arange"), .results = {{0, type_of(out)}}};
  locked([&] {
    before_write(out);
    std::vector<trace::ValueRef> operands;
    const auto add = [&](const char* name, const ir::Number& number, ir::DType dtype) {
      call.operands.push_back({name, {dtype, {}}});
      operands.push_back(trace::scalar(number, dtype));
    };
    if (!out.is_floating_point() ||
        (start.isIntegral(true) && step.isIntegral(true) && is_exact_in_int64(start, end))) {
      add("start", start.toLong(), ir::DType::I64);
      add("step", step.toLong(), ir::DType::I64);
    } else if (out.scalar_type() == at::kDouble) {
      add("start", start.toDouble(), ir::DType::F64);
      add("step", step.toDouble(), ir::DType::F64);
    } else {
      add("start", leading_part(start.toDouble()), ir::DType::F32);
      add("step", leading_part(step.toDouble()), ir::DType::F32);
      add("start_rest", start.toDouble() - leading_part(start.toDouble()), ir::DType::F32);
      add("step_rest", step.toDouble() - leading_part(step.toDouble()), ir::DType::F32);
    }
    const trace::ValueRef value =
        trace::record(ops::intern(std::move(call)), std::move(operands)).front();
    value->ascends = value->type.dtype == ir::DType::I64 && start.equal(0) && step.toLong() > 0;
    write(out, value);
  });
  return out;
}

at::Scalar item(const at::Tensor& self) { return number_in(to_host(self)); }

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", &copy);
  library.impl("fill_.Scalar", &fill_with_scalar);
  library.impl("fill_.Tensor", &fill_with_tensor);
  library.impl("zero_", &zero);
  library.impl("arange.start_out", &arange);
  library.impl("_local_scalar_dense", &item);
}

}  // namespace wholeop::device
