// Linear algebra that depends on more than an entry sees: an input's strides, or its values.
#include <ATen/core/Tensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_linalg_check_errors.h>
#include <ATen/ops/linalg_cholesky_ex.h>
#include <torch/library.h>

#include <tuple>
#include <utility>
#include <vector>

#include "device/own_call.h"
#include "device/tensor.h"

namespace wholeop::device {
namespace {

using at::Tensor;

/// Records `entry`, whose results are a number of each given type, an LU factorization and pivots.
std::vector<Tensor> determinant(const char* entry, const char* name, const Tensor& a,
                                const std::vector<at::ScalarType>& types) {
  TORCH_CHECK(a.dim() >= 2, name, ": The input tensor A must have at least 2 dimensions.");
  TORCH_CHECK(a.size(-1) == a.size(-2), name,
              ": A must be batches of square matrices, but they are ", a.size(-2), " by ",
              a.size(-1), " matrices");
  TORCH_CHECK(a.is_floating_point() || a.is_complex(), name,
              ": Expected a floating point or complex tensor as input. Got ", a.scalar_type());
  TORCH_CHECK(!at::isReducedFloatingType(a.scalar_type()), name,
              ": Low precision dtypes not supported. Got ", a.scalar_type());

  std::vector<Tensor> results;
  results.reserve(types.size() + 2);
  for (const at::ScalarType type : types) {
    results.push_back(empty(a.sizes().slice(0, a.dim() - 2), type));
  }
  results.push_back(empty(a.sizes(), a.scalar_type()).mT());
  results.push_back(empty(a.sizes().slice(0, a.dim() - 1), at::kInt));
  // Eager factors the transpose of such a matrix, and its backward formulas count on that.
  const bool is_transposed = a.is_contiguous() && !a.is_complex();
  record_own({.entry = entry, .operands = {{"A", is_transposed ? a.mT() : a}}, .results = results});
  return results;
}

std::tuple<Tensor, Tensor, Tensor> det(const Tensor& a) {
  const auto results = determinant("linalg_det", "linalg.det", a, {a.scalar_type()});
  return {results[0], results[1], results[2]};
}

std::tuple<Tensor, Tensor, Tensor, Tensor> slogdet(const Tensor& a) {
  const auto results = determinant("linalg_slogdet", "linalg.slogdet", a,
                                   {a.scalar_type(), at::toRealValueType(a.scalar_type())});
  return {results[0], results[1], results[2], results[3]};
}

Tensor cholesky(const Tensor& a, bool upper) {
  auto [factor, info] = at::linalg_cholesky_ex(a, upper);
  at::_linalg_check_errors(info, "cholesky", a.dim() == 2);
  return std::move(factor);
}

Tensor& store(Tensor& out, const Tensor& result) {
  require_ours(out);
  TORCH_CHECK(out.scalar_type() == result.scalar_type(), "Expected out tensor to have dtype ",
              result.scalar_type(), ", but got ", out.scalar_type(), " instead");
  if (at::native::resize_output(out, result.sizes())) {
    out.as_strided_(result.sizes(), result.strides());
  }
  return out.copy_(result);
}

std::tuple<Tensor&, Tensor&, Tensor&> det_out(const Tensor& a, Tensor& value, Tensor& lu,
                                              Tensor& pivots) {
  const auto [new_value, new_lu, new_pivots] = det(a);
  return {store(value, new_value), store(lu, new_lu), store(pivots, new_pivots)};
}

std::tuple<Tensor&, Tensor&, Tensor&, Tensor&> slogdet_out(const Tensor& a, Tensor& sign,
                                                           Tensor& logarithm, Tensor& lu,
                                                           Tensor& pivots) {
  const auto [new_sign, new_logarithm, new_lu, new_pivots] = slogdet(a);
  return {store(sign, new_sign), store(logarithm, new_logarithm), store(lu, new_lu),
          store(pivots, new_pivots)};
}

Tensor& cholesky_out(const Tensor& a, bool upper, Tensor& out) {
  TORCH_CHECK(c10::canCast(a.scalar_type(), out.scalar_type()),
              "cholesky: Expected result to be safely castable from ", a.scalar_type(),
              " dtype, but got result with dtype ", out.scalar_type());
  return store(out, cholesky(a, upper).to(out.scalar_type()));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_linalg_det", det);
  library.impl("_linalg_det.result", det_out);
  library.impl("_linalg_slogdet", slogdet);
  library.impl("_linalg_slogdet.sign", slogdet_out);
  library.impl("cholesky", cholesky);
  library.impl("cholesky.out", cholesky_out);
}

}  // namespace wholeop::device
