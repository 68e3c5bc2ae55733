#include "device/backend/transfer.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>

#include "device/backend/tensor.h"
#include "device/record/pacing.h"
#include "trace/execute.h"
#include "trace/sink.h"

namespace wholeop::device {
namespace {

/// Taking a view on the host saves compiling a program for it, but copies the whole storage.
bool is_worth_viewing_on_host(const trace::Layout& view, const trace::Storage& storage) {
  constexpr std::int64_t kSmallBytes = 1024L * 1024;
  // An export keeps all that is read as a guard.
  return !trace::is_exporting() &&
         storage.bytes() <=
             std::max(kSmallBytes, 4 * view.type().elements() * byte_width(view.type().dtype));
}

/// Whether the memory of `host` is laid out as a transfer of `tensor` is.
bool is_ready(const at::Tensor& host, const at::Tensor& tensor) {
  return host.is_cpu() && host.layout() == at::kStrided && host.sizes() == tensor.sizes() &&
         host.dtype() == tensor.dtype() && host.is_contiguous() && !host.is_conj() &&
         !host.is_neg() && !host._is_zerotensor();
}

at::Tensor fetch(const trace::ValueRef& value) {
  trace::prepare_read({value});
  at::Tensor host = at::detail::empty_cpu(value->type.shape, scalar_type_of(value->type.dtype));
  trace::download(value, host.mutable_data_ptr());
  return host;
}

/// What the storage holds for `tensor`, whatever its conjugate and negative bits say.
at::Tensor stored_values(const at::Tensor& tensor) {
  const at::TensorOptions options = at::dtype(tensor.scalar_type());
  trace::Storage& storage = storage_of(tensor.storage());
  trace::admit(storage.value());
  if (!storage.value() || tensor.numel() == 0) return at::zeros(tensor.sizes(), options);
  const trace::Layout view = layout_of(tensor);
  if (view.matches(storage.layout()) || !is_worth_viewing_on_host(view, storage)) {
    return fetch(storage.read(view));
  }

  storage.check_holds(view);
  const ir::Dims strides = storage.layout().strides();
  at::Tensor whole = fetch(trace::ValueRef(storage.value()));
  if (whole.strides() != at::IntArrayRef(strides)) {
    whole = at::empty_strided(whole.sizes(), strides, whole.options()).copy_(whole);
  }
  return at::empty({0}, options)
      .set_(whole.storage(), view.offset(), view.type().shape, view.strides());
}

}  // namespace

at::Tensor to_host(const at::Tensor& tensor) {
  at::Tensor host = locked([&] { return stored_values(tensor); });
  host._set_conj(tensor.is_conj());
  host._set_neg(tensor.is_neg());
  return host;
}

void copy_to_host(const at::Tensor& target, const at::Tensor& tensor) {
  const bool is_direct =
      is_ready(target, tensor) && !tensor.is_conj() && !tensor.is_neg() && locked([&] {
        const trace::Storage& storage = storage_of(tensor.storage());
        trace::admit(storage.value());
        const trace::ValueRef value = storage.value();
        if (!value || tensor.numel() == 0 || !layout_of(tensor).matches(storage.layout()))
          return false;
        trace::prepare_read({value});
        trace::download(value, target.mutable_data_ptr());
        return true;
      });
  if (!is_direct) target.copy_(to_host(tensor));
}

void copy_from_host(const at::Tensor& tensor, const at::Tensor& source) {
  at::assert_no_internal_overlap(tensor);
  at::Tensor staged = source;
  if (!is_ready(source, tensor)) {
    staged = at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()));
    staged.copy_(source);
  }
  if (tensor.numel() == 0) return;
  locked([&] {
    before_write(tensor);
    write(tensor, trace::upload(type_of(tensor), staged.const_data_ptr()));
    note_known(tensor, staged);
  });
}

}  // namespace wholeop::device
