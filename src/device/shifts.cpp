// The in-place shift operators, whose names do not follow from those of the functional ones.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace wholeop::device {
namespace {

template <typename Amount>
at::Tensor& shift_left(at::Tensor& self, const Amount& other) {
  return self.bitwise_left_shift_(other);
}

template <typename Amount>
at::Tensor& shift_right(at::Tensor& self, const Amount& other) {
  return self.bitwise_right_shift_(other);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("__ilshift__.Tensor", shift_left<at::Tensor>);
  library.impl("__ilshift__.Scalar", shift_left<at::Scalar>);
  library.impl("__irshift__.Tensor", shift_right<at::Tensor>);
  library.impl("__irshift__.Scalar", shift_right<at::Scalar>);
}

}  // namespace wholeop::device
