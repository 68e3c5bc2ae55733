// CUDA kernels for the composite "acme.softcap", which is cap * tanh(x / cap), and its gradient.
// A handler runs on the host. It launches on XLA's stream, and must not wait for the result.
#include <cuda_runtime.h>

#include <cstddef>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Floats = ffi::Buffer<ffi::F32>;

constexpr unsigned kThreads = 256;

__device__ std::size_t element() { return std::size_t{blockIdx.x} * kThreads + threadIdx.x; }

__global__ void forward(std::size_t count, const float* x, float* result, float cap) {
  if (const std::size_t i = element(); i < count) result[i] = cap * tanhf(x[i] / cap);
}

__global__ void backward(std::size_t count, const float* gradient, const float* x, float* result,
                         float cap) {
  if (const std::size_t i = element(); i < count) {
    const float t = tanhf(x[i] / cap);
    result[i] = gradient[i] * (1 - t * t);
  }
}

template <typename Kernel, typename... Arguments>
ffi::Error launch(Kernel kernel, cudaStream_t stream, std::size_t count, Arguments... arguments) {
  if (count == 0) return ffi::Error::Success();
  kernel<<<(count + kThreads - 1) / kThreads, kThreads, 0, stream>>>(count, arguments...);
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? ffi::Error::Success()
                               : ffi::Error::Internal(cudaGetErrorString(status));
}

ffi::Error softcap(cudaStream_t stream, Floats x, ffi::Result<Floats> result, double cap) {
  return launch(forward, stream, x.element_count(), x.typed_data(), result->typed_data(), cap);
}

// A backward composite takes the gradients of the outputs, and then the inputs.
ffi::Error softcap_backward(cudaStream_t stream, Floats gradient, Floats x,
                            ffi::Result<Floats> result, double cap) {
  return launch(backward, stream, x.element_count(), gradient.typed_data(), x.typed_data(),
                result->typed_data(), cap);
}

auto on_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(Softcap, softcap,
                              on_stream().Arg<Floats>().Ret<Floats>().Attr<double>("cap"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    SoftcapBackward, softcap_backward,
    on_stream().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<double>("cap"));
