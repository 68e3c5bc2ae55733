#include "device/raising/describe.h"

#include <ATen/TensorSubclassLikeUtils.h>

#include "device/backend/tensor.h"
#include "device/record/arguments.h"

namespace wholeop::device::raising {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;
using Described = std::optional<Step>;
using OptionalUse = std::optional<Use>;

std::optional<double> real(const at::Scalar& scalar) {
  return scalar.isComplex() || scalar.isSymbolic() ? std::nullopt
                                                   : std::optional(scalar.toDouble());
}

OptionalUse use(const c10::IValue& argument, std::optional<size_t> edge, bool is_complex = false) {
  if (!argument.isTensor()) {
    const auto number = real(argument.toScalar());
    return number ? OptionalUse({.number = number}) : std::nullopt;
  }
  const at::Tensor& tensor = argument.toTensor();
  if (!tensor.defined() || tensor.is_complex() != is_complex) return std::nullopt;
  if (is_host_scalar(tensor)) {
    const bool is_constant = !at::isTensorSubclassLike(tensor) && !tensor.requires_grad() &&
                             !tensor._fw_grad(0).defined();
    return is_constant ? use(number_in(tensor), edge) : std::nullopt;
  }
  if (!is_plain(tensor) || tensor.numel() == 0) return std::nullopt;
  Use made{.tensor = Snapshot(tensor), .edge = edge};
  const trace::ValueRef& value = storage_of(tensor.storage()).value();
  if (!value) return std::nullopt;
  if (made.tensor.is_whole() && !tensor.requires_grad()) made.number = value->known;
  return made;
}

OptionalUse times(OptionalUse operand, std::optional<double> coefficient) {
  if (!operand || !coefficient) return std::nullopt;
  operand->coefficient *= *coefficient;
  return operand;
}

template <size_t kCount>
Described step(Op op, OptionalUse (&&operands)[kCount],  // NOLINT(*-c-arrays): these can be moved.
               std::optional<double> number = 1) {
  if (!number) return std::nullopt;
  Described made(std::in_place);
  made->op = op;
  made->number = *number;
  for (OptionalUse& operand : operands) {
    if (!operand) return std::nullopt;
    made->operands.push_back(std::move(*operand));
  }
  return made;
}

bool is_last(std::int64_t dim, std::int64_t rank) {
  return rank > 0 && (dim == -1 || dim == rank - 1);
}

/// Of the first argument, by the second.
bool reduces_last(Arguments given) {
  return given[1].isIntList() && given[1].toIntList().size() == 1 &&
         is_last(given[1].toIntList().get(0), given[0].toTensor().dim());
}

template <Op kOp>
Described unary(Arguments given) {
  return step(kOp, {use(given[0], 0)});
}

template <int kHalves>
Described fixed_power(Arguments given) {
  return step(Op::Power, {use(given[0], 0)}, kHalves / 2.0);
}

Described power(Arguments given) {
  return step(Op::Power, {use(given[0], 0)}, real(given[1].toScalar()));
}

template <int kSign>
Described sum(Arguments given) {
  return step(Op::Add,
              {use(given[0], 0), times(times(use(given[1], 1), real(given[2].toScalar())), kSign)});
}

Described reversed_difference(Arguments given) {
  return step(Op::Add,
              {times(times(use(given[0], 0), real(given[2].toScalar())), -1), use(given[1], 1)});
}

Described product(Arguments given) {
  return step(Op::Multiply, {use(given[0], 0), use(given[1], 1)});
}

/// Whether it is view_as_complex of a tensor of floats.
bool is_in_pairs(const at::Tensor& tensor) {
  return !is_complex(storage_of(tensor.storage()).layout().type().dtype);
}

Described product_or_rotation(Arguments given) {
  const auto is_fit = [](const c10::IValue& each) {
    return holds_tensor(each) && each.toTensor().is_complex() && !each.toTensor().is_conj() &&
           is_ours(each.toTensor());
  };
  if (!is_fit(given[0]) || !is_fit(given[1])) return product(given);
  const size_t turned = given[0].toTensor().numel() >= given[1].toTensor().numel() ? 0 : 1;
  Described made = step(
      Op::Rotate, {use(given[turned], turned, true), use(given[1 - turned], 1 - turned, true)});
  if (made && !is_in_pairs(given[turned].toTensor())) made.reset();
  return made;
}

Described quotient(Arguments given) {
  Described made = product(given);
  if (made) made->operands[1].is_inverted = true;
  return made;
}

Described negation(Arguments given) {
  return step(Op::Multiply, {use(given[0], 0), Use{.number = -1}});
}

Described cast(Arguments given) {
  const at::Tensor& self = given[0].toTensor();
  const auto dtype = given[1].toOptional<at::ScalarType>();
  if (!self.is_floating_point() || !dtype || *dtype == self.scalar_type() || !is_ours(self))
    return std::nullopt;
  return unary<Op::Cast>(given);
}

template <bool kIsSum>
Described mean(Arguments given) {
  if (!reduces_last(given)) return std::nullopt;
  return step(Op::Mean, {use(given[0], 0)},
              kIsSum ? static_cast<double>(given[0].toTensor().size(-1)) : 1);
}

Described norm(Arguments given) {
  const bool fits = given[1].toScalar().equal(2) && reduces_last({given[0], given[2]});
  return fits ? unary<Op::Norm>(given) : std::nullopt;
}

Described at_least(Arguments given) {
  if (given[1].isNone() || (given.size() > 2 && !given[2].isNone())) return std::nullopt;
  return step(Op::AtLeast, {use(given[0], 0)}, real(given[1].toScalar()));
}

Described maximum(Arguments given) {
  const bool fits = is_last(given[1].toInt(), given[0].toTensor().dim()) && given[2].toBool();
  return fits ? unary<Op::Maximum>(given) : std::nullopt;
}

Described variance(Arguments given) {
  const bool fits = reduces_last(given) && !given[2].isNone() && given[2].toScalar().equal(0) &&
                    given[3].toBool();
  return fits ? unary<Op::Variance>(given) : std::nullopt;
}

Described softmax(Arguments given) {
  return is_last(given[1].toInt(), given[0].toTensor().dim()) ? unary<Op::Softmax>(given)
                                                              : std::nullopt;
}

template <Op kOp>
Described joined(Arguments given) {
  const auto parts = given[0].toListRef();
  if (parts.size() != 2 || !holds_tensor(parts[0]) ||
      !is_last(given[1].toInt(), parts[0].toTensor().dim() + (kOp == Op::Stack ? 1 : 0)))
    return std::nullopt;
  return step(kOp, {use(parts[0], 0), use(parts[1], 1)});
}

/// The seed and the offset are added once they have been drawn.
Described dropout(Arguments given) {
  if (!given[2].isNone() && !given[2].toBool()) return std::nullopt;
  return step(Op::Dropout, {use(given[0], 0)}, given[1].toDouble());
}

Described matmul(Arguments given) { return step(Op::Matmul, {use(given[0], 0), use(given[1], 1)}); }

Described added_matmul(Arguments given) {
  const auto alpha = real(given[4].toScalar());
  if (given[3].toScalar().equal(0) && !given[0].toTensor().requires_grad())
    return step(Op::Matmul, {use(given[1], 1), use(given[2], 2)}, alpha);
  return step(
      Op::AddMatmul,
      {times(use(given[0], 0), real(given[3].toScalar())), use(given[1], 1), use(given[2], 2)},
      alpha);
}

std::optional<double> number_of(const c10::IValue& argument) {
  const OptionalUse operand = use(argument, std::nullopt);
  return operand ? operand->number : std::nullopt;
}

Described masked_fill(Arguments given) {
  return step(Op::FillWhere, {use(given[0], 0), use(given[1], std::nullopt)}, number_of(given[2]));
}

Described where(Arguments given) {
  const OptionalUse mask = use(given[0], std::nullopt);
  if (const auto number = number_of(given[2]))
    return step(Op::FillUnless, {use(given[1], 0), mask}, number);
  return step(Op::FillWhere, {use(given[2], 1), mask}, number_of(given[1]));
}

}  // namespace

const std::map<std::string, Describe>& describers() {
  static const auto& all = *new std::map<std::string, Describe>{
      {"aten::add.Tensor", sum<1>},
      {"aten::add_.Tensor", sum<1>},
      {"aten::sub.Tensor", sum<-1>},
      {"aten::sub_.Tensor", sum<-1>},
      {"aten::rsub.Scalar", reversed_difference},
      {"aten::mul.Tensor", product_or_rotation},
      {"aten::mul_.Tensor", product},
      {"aten::div.Tensor", quotient},
      {"aten::div_.Tensor", quotient},
      {"aten::neg", negation},
      {"aten::pow.Tensor_Scalar", power},
      {"aten::sqrt", fixed_power<1>},
      {"aten::rsqrt", fixed_power<-1>},
      {"aten::reciprocal", fixed_power<-2>},
      {"aten::tanh", unary<Op::Tanh>},
      {"aten::erf", unary<Op::Erf>},
      {"aten::sigmoid", unary<Op::Sigmoid>},
      {"aten::silu", unary<Op::Silu>},
      {"aten::neg_", negation},
      {"aten::pow_.Scalar", power},
      {"aten::sqrt_", fixed_power<1>},
      {"aten::rsqrt_", fixed_power<-1>},
      {"aten::reciprocal_", fixed_power<-2>},
      {"aten::tanh_", unary<Op::Tanh>},
      {"aten::erf_", unary<Op::Erf>},
      {"aten::sigmoid_", unary<Op::Sigmoid>},
      {"aten::silu_", unary<Op::Silu>},
      {"aten::_to_copy", cast},
      {"aten::mean.dim", mean<false>},
      {"aten::sum.dim_IntList", mean<true>},
      {"aten::linalg_vector_norm", norm},
      {"aten::clamp_min", at_least},
      {"aten::clamp", at_least},
      {"aten::max.dim", maximum},
      {"aten::var.correction", variance},
      {"aten::_softmax", softmax},
      {"aten::cat", joined<Op::Concatenate>},
      {"aten::stack", joined<Op::Stack>},
      {"aten::native_dropout", dropout},
      {"aten::mm", matmul},
      {"aten::bmm", matmul},
      {"aten::baddbmm", added_matmul},
      {"aten::masked_fill.Scalar", masked_fill},
      {"aten::masked_fill_.Scalar", masked_fill},
      {"aten::masked_fill.Tensor", masked_fill},
      {"aten::masked_fill_.Tensor", masked_fill},
      {"aten::where.self", where},
  };
  return all;
}

}  // namespace wholeop::device::raising
