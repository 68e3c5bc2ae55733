from functools import partial
from math import inf, nan

import pytest
import torch

pytestmark = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@pytest.fixture
def along(name, with_gradients):
    return lambda dim: with_gradients(partial(getattr(torch, name), dim=dim))


@pytest.fixture
def kernels(name):
    return {name, f"{name}_backward"}


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((), 0),
        ((5, 3), -1),
        ((2, 151, 131), 2),
        ((3, 50257), -1),
        ((19, 3), 0),
        ((7, 33, 157), -2),
    ],
    ids=str,
)
def test_softmax_is_accurate(along, kernels, shape, dim, dtype, check_accuracy):
    check_accuracy(along(dim), [torch.randn(shape), torch.randn(shape)], kernels, dtype)


@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_softmax_of_large_logits(along, kernels, shift, check_accuracy):
    check_accuracy(along(-1), [torch.randn(5, 3), torch.randn(5, 3) + shift], kernels)


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_of_extreme_values(along, kernels, dim, check_extremes):
    logits = torch.randn(13, 91)
    for row, value in enumerate([inf, -inf, nan, 3e38]):
        logits[2 * row, 0] = logits[2 * row + 1, -1] = value
    logits[8] = -inf
    logits[9, 1:] = -inf
    logits[10] = torch.finfo(torch.float32).min
    if dim == 0:
        logits = logits.T.contiguous()
    check_extremes(along(dim), [torch.randn(logits.shape), logits], kernels)


def test_softmax_passes_on_extreme_gradients(along, kernels, check_extremes):
    gradient = torch.randn(13, 91)
    gradient[0, 0], gradient[1, -1], gradient[2, 70] = inf, -inf, nan
    check_extremes(along(1), [gradient, torch.randn(13, 91)], kernels)
