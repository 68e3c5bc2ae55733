// Between PyTorch's tensors and the trace layer's storages and values.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

#include "device/backend/addresses.h"
#include "eager/dtypes.h"
#include "runtime/host.h"
#include "trace/storage.h"

namespace wholeop::device {

inline constexpr c10::DeviceType kDeviceType = c10::DeviceType::PrivateUse1;
inline const c10::Device kDevice(kDeviceType, 0);

inline bool is_ours(const at::Tensor& tensor) { return tensor.is_privateuseone(); }
/// For forward-mode differentiation.
bool has_tangent(const at::Tensor& tensor);
/// Ours, and not batched, dual, negated or otherwise in need of dispatch keys that a call of our
/// own skips, with no dispatch mode that should see the call.
bool is_plain(const at::Tensor& tensor);
/// Throws PyTorch's usual error for mixed devices.
[[noreturn]] void refuse_device(const at::Tensor& tensor);
inline void require_ours(const at::Tensor& tensor) {
  if (!is_ours(tensor)) refuse_device(tensor);
}

inline std::optional<ir::DType> supported_dtype(at::ScalarType type) {
  static constexpr auto kDtypes = [] {
    std::array<std::optional<ir::DType>, c10::NumScalarTypes> all{};
    for (size_t i = 0; i < eager::kScalarTypes.size(); ++i)
      all.at(static_cast<size_t>(eager::kScalarTypes.at(i))) = static_cast<ir::DType>(i);
    return all;
  }();
  return kDtypes.at(static_cast<size_t>(type));
}

[[noreturn]] void refuse_dtype(at::ScalarType type);
/// Throws for a dtype that the device cannot hold.
inline ir::DType dtype_of(at::ScalarType type) {
  const std::optional<ir::DType> dtype = supported_dtype(type);
  if (!dtype) refuse_dtype(type);
  return *dtype;
}

using eager::scalar_type_of;
ir::Type type_of(const at::Tensor& tensor);

/// The type in which a program takes a scalar of type `given` that is bound for a `target`.
ir::DType scalar_dtype(ir::DType given, ir::DType target);

at::Tensor tensor_at(TensorAddress address);
TensorAddress address_of(const at::Tensor& tensor);
c10::Allocator* allocator();
trace::Storage& storage_of(const c10::Storage& storage);
at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type);
at::Tensor empty(at::IntArrayRef sizes, at::ScalarType type,
                 std::optional<at::MemoryFormat> format = std::nullopt);

/// Calls `body` with the trace Lock held, and turns its errors into PyTorch's.
template <typename Body>
auto locked(const Body& body) {
  const trace::Lock lock;
  try {
    return body();
  } catch (const runtime::Error& error) {
    if (error.kind() == runtime::Error::Kind::Runtime) throw;
    std::rethrow_exception(runtime::host().exception_for(error));
  }
}

// The caller of these holds the Lock.

trace::Layout layout_of(const at::Tensor& tensor);
/// Whether layout_of would give just that.
bool has_layout(const at::Tensor& tensor, const trace::Layout& layout);
/// Runs the checks of other threads that an op on these tensors waits for. It comes before the op's
/// first read, since the functions after it only record.
void admit(c10::ArrayRef<const at::Tensor*> operands, c10::ArrayRef<at::Tensor> targets = {});
trace::ValueRef read(const at::Tensor& tensor);
/// `dtype` is what scalar_dtype gives.
trace::ValueRef scalar_value(const at::Scalar& scalar, ir::DType dtype);
/// Converts and broadcasts `value` to the tensor's type.
void write(const at::Tensor& tensor, trace::ValueRef value);
/// After a write: if the tensor is a single float, notes that it equals `host`.
void note_known(const at::Tensor& tensor, const at::Tensor& host);
/// The `seed` and `offset` operands of the next random op. Throws for another device's generator.
/// A mask from the default generator differs between the ranks of a process group.
std::array<trace::ValueRef, 2> next_random_operands(
    bool is_mask, const std::optional<at::Generator>& generator = std::nullopt);

}  // namespace wholeop::device
