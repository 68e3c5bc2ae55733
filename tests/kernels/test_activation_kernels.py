from functools import partial
from math import inf, nan

import pytest
import torch
from torch.nn import functional

KERNELS = {"gelu", "gelu_backward"}


@pytest.fixture(params=["none", "tanh"])
def gelu(request, with_gradients):
    return with_gradients(partial(functional.gelu, approximate=request.param))


@pytest.mark.parametrize("shape", [(), (3,), (7, 13), (257, 263)], ids=str)
def test_gelu_is_accurate(gelu, shape, dtype, check_accuracy):
    check_accuracy(gelu, [torch.randn(shape), 2 * torch.randn(shape) + 1], KERNELS, dtype)


@pytest.mark.parametrize("shape", [(), (7, 13), (257, 263)], ids=str)
def test_silu_is_accurate(shape, dtype, with_gradients, check_accuracy):
    inputs = [torch.randn(shape), 4 * torch.randn(shape) + 1]
    check_accuracy(with_gradients(functional.silu), inputs, {"silu", "silu_backward"}, dtype)


def test_silu_of_extreme_values(with_gradients, check_extremes):
    values = torch.tensor([inf, -inf, nan, 0.0, -0.0, 1e-30, 20, -20, 100, -100, 1e30, -1e30, 1])
    inputs = [torch.ones(7, 13), values.repeat(7, 1)]
    check_extremes(with_gradients(functional.silu), inputs, {"silu", "silu_backward"})


def test_gelu_of_extreme_values(gelu, check_extremes):
    values = torch.tensor([inf, -inf, nan, 0.0, -0.0, 1e-30, 9, -9, 14, -14, 100, 1e13, -1e13])
    # Seven copies reach the unrolled loop and the ragged end at every vector width.
    check_extremes(gelu, [torch.ones(7, 13), values.repeat(7, 1)], KERNELS)


def test_gelu_passes_on_extreme_gradients(gelu, check_extremes):
    gradient = torch.randn(7, 13)
    gradient[:, :3] = torch.tensor([inf, -inf, nan])
    check_extremes(gelu, [gradient, torch.rand(7, 13)], KERNELS)


@pytest.mark.both_ways
def test_an_operand_that_is_read_again_is_not_overwritten(check_accuracy):
    def twice(x):
        inner = x * 2
        gradient = torch.ops.aten.silu_backward(inner, inner)
        return [
            functional.gelu(inner) + inner,
            functional.gelu(x),
            gradient,
            functional.gelu(x * 3),
        ]

    check_accuracy(twice, [torch.randn(40, 50)], {"gelu", "silu_backward"})
