#include "device/backend/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <utility>

#include "device/autograd/saved_tensor_hooks.h"
#include "device/backend/steps.h"
#include "device/record/arguments.h"
#include "eager/recycled.h"
#include "ops/catalogue.h"
#include "trace/execute.h"
#include "trace/record.h"

namespace wholeop::device {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

/// PyTorch conjugates and negates by setting a bit in a view. Each undoes itself.
[[gnu::noinline]] trace::ValueRef apply_lazy_bits(const at::Tensor& tensor, trace::ValueRef value) {
  const auto apply = [&](std::string_view name) {
    const ops::CallRef call = ops::intern({.entry = &ops::entry(name),
                                           .operands = {{"self", value->type}},
                                           .results = {{0, value->type}}});
    value = trace::record(call, {value}).front();
  };
  if (tensor.is_conj()) apply("conjugate_view");
  if (tensor.is_neg()) apply("neg");
  return value;
}

trace::ValueRef with_lazy_bits(const at::Tensor& tensor, trace::ValueRef value) {
  return tensor.is_conj() || tensor.is_neg() ? apply_lazy_bits(tensor, std::move(value))
                                             : std::move(value);
}

at::Tensor with_storage(size_t bytes, caffe2::TypeMeta type) {
  return eager::make_tensor(eager::make_storage(bytes, allocator()->allocate(bytes), allocator()),
                            kKeys, type);
}

trace::Storage& storage_at(TensorAddress address) {
  const at::Tensor tensor = tensor_at(address);
  require_ours(tensor);
  return storage_of(tensor.storage());
}

}  // namespace

// Asking PyTorch takes a mutex. A view may have its base's.
bool has_tangent(const at::Tensor& tensor) {
  const auto* const meta = torch::autograd::impl::get_autograd_meta(tensor);
  return meta != nullptr && (meta->fw_grad_ || meta->is_view_) && tensor._fw_grad(0).defined();
}

bool is_plain(const at::Tensor& tensor) {
  return is_ours(tensor) && !at::isTensorSubclassLike(tensor) && !tensor.is_nested() &&
         !tensor.is_neg() && !tensor._is_zerotensor() && !has_tangent(tensor) &&
         !c10::impl::tls_local_dispatch_key_set().included_.has(
             c10::DispatchKey::FuncTorchDynamicLayerFrontMode);
}

void refuse_device(const at::Tensor& tensor) {
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but found ", kDevice, " and ",
              tensor.device(), ". Move them with .to(\"wholeop\").");
}

void refuse_dtype(at::ScalarType type) {
  C10_THROW_ERROR(TypeError, c10::str("wholeop cannot hold tensors of dtype ", type));
}

ir::Type type_of(const at::Tensor& tensor) {
  return {dtype_of(tensor.scalar_type()), tensor.sizes().vec()};
}

trace::Layout layout_of(const at::Tensor& tensor) {
  return {dtype_of(tensor.scalar_type()), tensor.sizes(), tensor.strides(),
          tensor.storage_offset()};
}

bool has_layout(const at::Tensor& tensor, const trace::Layout& layout) {
  return layout.is(dtype_of(tensor.scalar_type()), tensor.sizes(), tensor.strides(),
                   tensor.storage_offset());
}

ir::DType scalar_dtype(ir::DType given, ir::DType target) {
  if (given == ir::DType::Bool) return given;
  const bool is_single = real_type(widened(target)) == ir::DType::F32;
  if (is_complex(given)) return is_single ? ir::DType::C64 : ir::DType::C128;
  // No int64 holds 2^63. For an op on integers, eager wraps it too.
  if (!is_float(given) && (given != ir::DType::U64 || !is_float(real_type(target))))
    return ir::DType::I64;
  return is_single ? ir::DType::F32 : ir::DType::F64;
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) {
  dtype_of(type);
  at::detail::check_size_nonnegative(sizes);
  const caffe2::TypeMeta meta = c10::scalarTypeToTypeMeta(type);
  at::Tensor tensor =
      with_storage(at::detail::computeStorageNbytes(sizes, strides, meta.itemsize()), meta);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type,
                 std::optional<at::MemoryFormat> format) {
  dtype_of(type);
  if (format) return at::detail::empty_generic(sizes, allocator(), kKeys, type, format);
  at::detail::check_size_nonnegative(sizes);
  const caffe2::TypeMeta meta = c10::scalarTypeToTypeMeta(type);
  at::Tensor tensor =
      with_storage(at::detail::computeStorageNbytesContiguous(sizes, meta.itemsize()), meta);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

void admit(c10::ArrayRef<const at::Tensor*> operands, c10::ArrayRef<at::Tensor> targets) {
  notice_backward();
  notice_saved_tensor_hooks();
  // During each run, other threads may write what has been looked at.
  for (std::uint64_t turn = 0; std::exchange(turn, trace::Lock::turn()) != trace::Lock::turn();) {
    for (const at::Tensor* tensor : operands) {
      if (tensor->defined() && is_ours(*tensor))
        trace::admit(storage_of(tensor->storage()).value());
    }
    for (const at::Tensor& tensor : targets) {
      const trace::Storage& storage = storage_of(tensor.storage());
      if (storage.value() && !layout_of(tensor).covers(storage.bytes()))
        trace::admit(storage.value());
    }
  }
}

trace::ValueRef read(const at::Tensor& tensor) {
  require_ours(tensor);
  notice_backward();
  trace::Storage& storage = storage_of(tensor.storage());
  storage.is_weight |= tensor.requires_grad();
  return with_lazy_bits(tensor, has_layout(tensor, storage.layout())
                                    ? storage.read(storage.layout())
                                    : storage.read(layout_of(tensor)));
}

trace::ValueRef scalar_value(const at::Scalar& scalar, ir::DType dtype) {
  if (is_complex(dtype)) {
    const c10::complex<double> wide = scalar.toComplexDouble();
    const c10::complex<float> narrow(wide);
    return dtype == ir::DType::C64 ? trace::upload({dtype, {}}, &narrow)
                                   : trace::upload({dtype, {}}, &wide);
  }
  if (scalar.isBoolean()) return trace::scalar(scalar.toBool(), dtype);
  if (scalar.isFloatingPoint()) return trace::scalar(scalar.toDouble(), dtype);
  if (scalar.type() != at::kUInt64) return trace::scalar(scalar.toLong(), dtype);
  if (is_float(dtype)) return trace::scalar(scalar.toDouble(), dtype);
  return trace::scalar(static_cast<std::int64_t>(scalar.toUInt64()), dtype);
}

void write(const at::Tensor& tensor, trace::ValueRef value) {
  const trace::Layout layout = layout_of(tensor);
  notice_backward();
  trace::Storage& storage = storage_of(tensor.storage());
  storage.is_weight |= tensor.requires_grad();
  if (value->number || value->type != layout.type())
    value = trace::copy_of(std::move(value), layout.type());
  storage.write(layout, with_lazy_bits(tensor, std::move(value)));
}

at::Tensor tensor_at(TensorAddress address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has only the number.
  auto* const impl = reinterpret_cast<c10::TensorImpl*>(address);
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

TensorAddress address_of(const at::Tensor& tensor) {
  return reinterpret_cast<TensorAddress>(tensor.unsafeGetTensorImpl());
}

std::vector<trace::ValueRef> read_all(const TensorAddresses& tensors) {
  for (const TensorAddress tensor : tensors) trace::admit(storage_at(tensor).value());
  std::vector<trace::ValueRef> values;
  values.reserve(tensors.size());
  for (const TensorAddress tensor : tensors) values.push_back(read(tensor_at(tensor)));
  return values;
}

std::set<const trace::Storage*> storages_of(const TensorAddresses& tensors) {
  std::set<const trace::Storage*> storages;
  for (const TensorAddress tensor : tensors) storages.insert(&storage_at(tensor));
  return storages;
}

ir::Type type_at(TensorAddress tensor) { return type_of(tensor_at(tensor)); }

void shard(TensorAddress tensor, ir::ShardingRef sharding) {
  storage_at(tensor).shard(layout_of(tensor_at(tensor)), sharding);
}

void write_all(const TensorAddresses& tensors, const std::vector<trace::ValueRef>& values) {
  for (const TensorAddress tensor : tensors) admit({}, tensor_at(tensor));
  for (size_t i = 0; i < tensors.size(); ++i) write(tensor_at(tensors[i]), values.at(i));
}

void note_known(const at::Tensor& tensor, const at::Tensor& host) {
  const trace::Storage& storage = storage_of(tensor.storage());
  if (tensor.dim() == 0 && tensor.is_floating_point() && !tensor.is_neg() &&
      layout_of(tensor).covers(storage.bytes())) {
    storage.value()->known = number_in(host).toDouble();
  }
}

}  // namespace wholeop::device
