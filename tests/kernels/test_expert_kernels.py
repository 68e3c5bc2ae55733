"""The experts of a mixture, and grouped products."""

from functools import partial

import pytest
import torch

import current_layers as layers
import wholeop
from current_layers import and_gradients
from support import DEVICE, NAN, assert_parity

pytestmark = pytest.mark.both_ways

KERNELS = {"experts", "experts_backward"}


def random_inputs(tokens=37, choices=3, count=9, width=21, inner=19, halves=2):
    """Half of all choices go to one expert, some to none, and the first expert gets no token."""
    indices = torch.randint(1, count + 1, (tokens, choices))
    return [
        torch.randn(tokens, width),
        indices.where(torch.rand(tokens, choices) < 0.5, count - 1),
        torch.rand(tokens, choices),
        torch.randn(count, halves * inner, width) / width**0.5,
        torch.randn(count, width, inner) / inner**0.5,
        torch.randn(count, halves * inner),
        torch.randn(count, width),
    ]


@pytest.mark.parametrize("sizes", [(), (1, 1, 2, 1, 1), (210, 2, 5, 70, 33)], ids=str)
def test_gated_experts(sizes, dtype, check_accuracy):
    inputs = random_inputs(*sizes)[: 5 if sizes else 7]
    check_accuracy(and_gradients(layers.experts), inputs, KERNELS, dtype)


@pytest.mark.parametrize("activation", ["linear", "relu", "relu2", "gelu", "gelu_new"])
def test_plain_experts_with_transposed_weights(activation, check_accuracy):
    function = partial(layers.experts, activation=activation, is_transposed=True)
    check_accuracy(and_gradients(function), random_inputs(halves=1), KERNELS)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("gpt_oss", "GptOssExperts"),
        ("deepseek_v4", "DeepseekV4Experts"),
        ("bailing_hybrid", "BailingHybridExperts"),
        ("beam", "BeamExperts"),
    ],
)
def test_gates_with_limits_or_in_pairs(model, name, check_accuracy):
    function = partial(layers.experts, gate=layers.function_of(model, name)._apply_gate)
    check_accuracy(and_gradients(function), random_inputs(), KERNELS)


def test_a_gate_of_the_users_gets_real_tensors_alone():
    seen = []

    def gate(self, projected):
        seen.append(type(projected))
        first, second = projected.chunk(2, dim=-1)
        return self.act_fn(first) * second

    assert_parity(partial(layers.experts, gate=gate), *random_inputs(), rtol=1e-4, atol=1e-4)
    assert set(seen) == {torch.Tensor}
    assert "experts" not in wholeop.metrics().composites


@pytest.mark.parametrize("wanted", [(0,), (2,), (3,), (4, 5)], ids=str)
def test_only_some_gradients(wanted, with_gradients, check_accuracy):
    inputs = [torch.randn(37, 21), *random_inputs()]
    check_accuracy(with_gradients(layers.experts, wanted), inputs, KERNELS)


def test_a_nan_stays_with_its_token_and_its_experts(check_extremes):
    x, indices, *rest = random_inputs()
    x[3, 1] = NAN
    check_extremes(and_gradients(layers.experts), [x, indices.clamp(max=8), *rest], KERNELS)


def test_a_second_derivative():
    def gradients(*given):
        total = layers.experts(*given).sin().sum()
        return torch.autograd.grad(total, [given[0], given[3]], create_graph=True)

    assert_parity(gradients, *random_inputs(5, 2, 3, 4, 4), rtol=1e-4, atol=1e-4)


def test_the_input_may_be_overwritten_before_the_backward_pass():
    def residual(x, indices, *rest):
        x, indices = x * 2, indices.clamp(max=8)
        x += layers.experts(x, indices, *rest)
        indices.zero_()
        return x

    *inputs, _, _ = random_inputs()
    on_cpu = and_gradients(lambda x, i, *rest: 2 * x + layers.experts(2 * x, i.clamp(max=8), *rest))
    found = and_gradients(residual)(*(x.to(DEVICE) for x in inputs))
    torch.testing.assert_close([x.cpu() for x in found], on_cpu(*inputs), rtol=1e-4, atol=1e-4)


def test_routing_changes_no_program():
    for _ in range(3):
        wholeop.reset_metrics()
        and_gradients(layers.experts)(*(x.to(DEVICE) for x in random_inputs()))[1].cpu()
    assert wholeop.metrics().compiles == 0
    assert wholeop.metrics().executions == 1


def grouped_in_float64(a, b, ends):
    starts = [0, *ends.tolist()]
    shares = list(map(slice, starts, starts[1:]))
    if a.dim() == b.dim():
        return torch.stack([a[:, share] @ b[share] for share in shares])
    if a.dim() == 3:
        return grouped_in_float64(b.T, a.mT, ends).T
    return torch.cat([a[share] @ b[i] for i, share in enumerate(shares)])


def test_grouped_products(dtype, check_accuracy):
    def products(rows, other, stack, ends):
        multiply = grouped_in_float64 if rows.is_cpu else torch._grouped_mm
        pairs = [(rows, stack), (other, stack.mT), (stack, other.T), (rows.T, other)]
        return [multiply(a, b, ends) for a, b in pairs]

    ends = torch.tensor([0, 150, 150, 151, 170, 200], dtype=torch.int32)
    inputs = [torch.randn(200, 24), torch.randn(200, 72), torch.randn(6, 24, 72), ends]
    check_accuracy(products, inputs, {"grouped_mm"}, dtype)


def test_rows_of_no_group_are_zero(on_device):
    def products(rows, stack, ends):
        return [torch._grouped_mm(rows, stack, ends), torch._grouped_mm(stack, rows.T, ends).T]

    inputs = [torch.ones(8, 4), torch.ones(2, 4, 4), torch.tensor([2, 5], dtype=torch.int32)]
    for found in on_device(products, inputs, {"grouped_mm"}):
        assert found[:, 0].tolist() == [4] * 5 + [0] * 3
