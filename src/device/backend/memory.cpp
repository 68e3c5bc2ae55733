#include "device/backend/memory.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <utility>

#include "device/backend/steps.h"
#include "device/backend/tensor.h"
#include "device/backend/transfer.h"

namespace wholeop::device {
namespace {

at::ScalarType checked_dtype(std::optional<at::ScalarType> dtype, std::optional<at::Device> device,
                             std::optional<bool> pin_memory) {
  if (device) check_device(*device);
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  return c10::dtype_or_default(dtype);
}

at::Tensor empty_op(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                    std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  return empty(sizes, checked_dtype(dtype, device, pin_memory), format);
}

at::Tensor empty_strided_op(at::IntArrayRef sizes, at::IntArrayRef strides,
                            std::optional<at::ScalarType> dtype,
                            std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                            std::optional<bool> pin_memory) {
  return empty_strided(sizes, strides, checked_dtype(dtype, device, pin_memory));
}

/// Forward-mode AD's stand-in for a missing tangent. A storage never written reads as zeros.
at::Tensor zero_tensor(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                       std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                       std::optional<bool> pin_memory) {
  const c10::DispatchKeySet keys{c10::DispatchKey::PrivateUse1, c10::DispatchKey::ZeroTensor};
  return at::detail::empty_generic(sizes, allocator(), keys,
                                   checked_dtype(dtype, device, pin_memory), std::nullopt);
}

void grow_to_fit(const at::Tensor& self) {
  const auto bytes = at::detail::computeStorageNbytes(self.sizes(), self.strides(),
                                                      self.element_size(), self.storage_offset());
  if (bytes > self.storage().nbytes()) resize_storage(self.storage(), bytes);
}

const at::Tensor& resize(const at::Tensor& self, at::IntArrayRef sizes,
                         std::optional<at::MemoryFormat> format) {
  at::detail::check_size_nonnegative(sizes);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  if (self.sizes() != sizes) impl.set_sizes_contiguous(sizes);
  if (format) impl.empty_tensor_restride(*format);
  grow_to_fit(self);
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the op's signature.
}

/// torch.load and pickle fill a storage with bytes, and only then say what they are. Left so, they
/// would be reinterpreted by every program that reads them.
void give_dtype_to_bytes(const at::Tensor& self) {
  const auto bytes = static_cast<std::int64_t>(self.storage().nbytes());
  if (self.element_size() == 1 || bytes % self.element_size() != 0) return;
  locked([&] {
    const trace::Storage& storage = storage_of(self.storage());
    const trace::ValueRef& value = storage.value();
    if (!value || !value->buffer || value->type.dtype != ir::DType::U8) return;
    const at::Tensor whole =
        layout_of(self).covers(bytes)
            ? self
            : at::native::as_strided_tensorimpl(self, {bytes / self.element_size()}, {1}, 0);
    copy_from_host(whole, to_host(whole));
  });
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, std::int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  c10::TensorImpl& impl = *self.unsafeGetTensorImpl();
  impl.set_storage_offset(offset);
  if (strides.empty()) {
    impl.set_sizes_contiguous(sizes);
  } else {
    impl.set_sizes_and_strides(sizes, strides);
  }
  grow_to_fit(self);
  give_dtype_to_bytes(self);
  return self;
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_storage(self, empty({0}, self.scalar_type()).storage(), 0, {0}, {});
}

// There is one stream.
void record_stream(at::Tensor& /*self*/, at::Stream /*stream*/) {}

// A clone shares its source's buffer until either is written, so it is lazy as it is.
at::Tensor lazy_clone(const at::Tensor& self) { return self.clone(); }

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str(op.schema().name(),
                           ": wholeop holds only dense and sparse COO tensors. Keep those of other "
                           "layouts, and nested ones, on the CPU."));
}

// Lets Module.to change each Parameter in place. Otherwise it makes new ones, which unties tied
// weights and leaves an existing optimizer with the old ones.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return (tensor.is_cpu() || is_ours(tensor)) && tensor.layout() == at::kStrided &&
           !tensor.is_quantized() && !tensor.is_nested();
  };
  if (self.is_sparse() && from.is_sparse()) return self.device() == from.device();
  if (!is_dense(self) || !is_dense(from)) return false;
  // This is all that a backend sees of `self.data = from`.
  note_new_data(address_of(self), address_of(from));
  return true;
}

}  // namespace

void check_device(c10::Device device) {
  TORCH_CHECK(device.index() <= 0, "there is no device ", device, "; wholeop has one, ", kDevice);
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  const c10::Storage resized(c10::Storage::use_byte_size_t(), static_cast<std::int64_t>(bytes),
                             allocator());
  locked([&] {
    trace::Storage& old = storage_of(storage);
    if (old.value()) {
      const auto kept = std::min(old.bytes(), static_cast<std::int64_t>(bytes));
      const ir::DType dtype = old.layout().type().dtype;
      const trace::Layout layout = kept % byte_width(dtype) == 0
                                       ? trace::Layout::flat(dtype, kept / byte_width(dtype))
                                       : trace::Layout::flat(ir::DType::U8, kept);
      storage_of(resized).write(layout, old.read(layout));
    }
    storage.set_data_ptr_noswap(std::move(resized.mutable_data_ptr()));
    storage.set_nbytes(bytes);
  });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", &empty_op);
  library.impl("empty_strided", &empty_strided_op);
  library.impl("_efficientzerotensor", &zero_tensor);
  library.impl("resize_", &resize);
  library.impl("set_", &set_empty);
  library.impl("set_.source_Storage",
               static_cast<at::Tensor& (*)(at::Tensor&, at::Storage)>(&at::native::set_));
  library.impl("set_.source_Storage_storage_offset", &set_storage);
  library.impl("set_.source_Tensor", &at::native::set_tensor_);
  library.impl("record_stream", &record_stream);
  library.impl("_lazy_clone", &lazy_clone);
  library.impl("is_set_to", &at::native::is_set_to);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("view", &at::native::view);
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("unfold", &at::native::unfold);
  library.impl("view_as_real", &at::native::view_as_real);
  library.impl("view_as_complex", &at::native::view_as_complex);
  library.impl("_has_compatible_shallow_copy_type", &has_compatible_shallow_copy_type);
}

TORCH_LIBRARY_IMPL(_, SparseCsrPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

TORCH_LIBRARY_IMPL(_, NestedTensorPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", &has_compatible_shallow_copy_type);
}

}  // namespace wholeop::device
