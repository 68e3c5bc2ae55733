// Kernels for the composite "acme.softcap", which is cap * tanh(x / cap), and for its gradient.
// They need only XLA's FFI headers, and link against nothing.
#include <cmath>
#include <cstddef>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

ffi::Error softcap(Floats x, ffi::Result<Floats> result, double cap) {
  if (cap <= 0) return ffi::Error::InvalidArgument("softcap: cap must be positive");
  const auto limit = static_cast<float>(cap);
  for (std::size_t i = 0; i < x.element_count(); ++i) {
    result->typed_data()[i] = limit * std::tanh(x.typed_data()[i] / limit);
  }
  return ffi::Error::Success();
}

// A backward composite takes the gradients of the outputs, and then the inputs.
ffi::Error softcap_backward(Floats gradient, Floats x, ffi::Result<Floats> result, double cap) {
  for (std::size_t i = 0; i < x.element_count(); ++i) {
    const float t = std::tanh(x.typed_data()[i] / static_cast<float>(cap));
    result->typed_data()[i] = gradient.typed_data()[i] * (1 - t * t);
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(Softcap, softcap,
                              ffi::Ffi::Bind().Arg<Floats>().Ret<Floats>().Attr<double>("cap"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SoftcapBackward, softcap_backward,
    ffi::Ffi::Bind().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<double>("cap"));
