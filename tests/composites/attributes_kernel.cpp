// Gives back the attributes that it was called with, as numbers.
#include <cstdint>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;
using Doubles = ffi::Buffer<ffi::F64>;

ffi::Error echo(Doubles /*x*/, ffi::Result<Doubles> result, bool flag, std::int64_t count,
                std::string_view dtype, ffi::Span<const std::int64_t> sizes,
                ffi::Span<const double> rates, ffi::Dictionary names) {
  double* const numbers = result->typed_data();
  numbers[0] = flag ? 1 : 0;
  numbers[1] = static_cast<double>(count);
  numbers[2] = dtype == "bf16" ? 1 : 0;
  numbers[3] = static_cast<double>(sizes[1]);
  numbers[4] = rates[0] + rates[1];
  numbers[5] = static_cast<double>(names.get<std::string_view>("1")->size());
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(Echo, echo,
                              ffi::Ffi::Bind()
                                  .Arg<Doubles>()
                                  .Ret<Doubles>()
                                  .Attr<bool>("flag")
                                  .Attr<std::int64_t>("count")
                                  .Attr<std::string_view>("dtype")
                                  .Attr<ffi::Span<const std::int64_t>>("sizes")
                                  .Attr<ffi::Span<const double>>("rates")
                                  .Attr<ffi::Dictionary>("names"));
