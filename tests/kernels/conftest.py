"""Runs a computation with kernels, decomposed and in eager PyTorch, and compares the results."""

import pytest
import torch

import wholeop
from wholeop import _native

# A sum's rounding error follows the size of its terms, not of each result. So the bound is this
# many float32 roundings of the largest result, which stays tight for tiny probabilities too.
ROUNDINGS = 32


@pytest.fixture(autouse=True)
def _without_onednn():
    # oneDNN's results for infinities depend on the instruction set; ATen's own do not. The flag
    # cannot be assigned in a process that has imported PyTorch's test suites.
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        yield


@pytest.fixture
def select_variant():
    previous = _native.active_variant()
    yield _native.select_variant
    _native.select_variant(previous)


@pytest.fixture(params=_native.available_variants())
def variant(request, select_variant):
    select_variant(request.param)
    return request.param


@pytest.fixture
def with_gradients():
    """Turns `function(*inputs)` into a function of (output gradient, *inputs) that gives the output
    and the gradients of the inputs at the positions in `wanted`, by default all."""

    def wrap(function, wanted=None):
        def run(gradient, *inputs):
            leaves = [inputs[index].requires_grad_() for index in wanted or range(len(inputs))]
            output = function(*inputs)
            output.backward(gradient)
            return [output.detach(), *(leaf.grad for leaf in leaves)]

        return run

    return wrap


@pytest.fixture
def on_device():
    """Gives the results of `function` on the device, checking that exactly `kernels` ran."""

    def run(function, inputs, kernels):
        with wholeop.options(kernels=bool(kernels), strict=True):
            wholeop.reset_metrics()
            results = function(*(tensor.to("wholeop") for tensor in inputs))
            results = [result.cpu() for result in results]
        assert set(wholeop.metrics().kernels) == set(kernels)
        assert not wholeop.metrics().fallbacks
        return results

    return run


@pytest.fixture
def check_accuracy(variant, on_device):
    """Holds the kernels and the decomposition to eager PyTorch's result in float64."""

    def check(function, inputs, kernels):
        expected = function(*(tensor.double() for tensor in inputs))
        for path in (kernels, set()):
            for actual, exact in zip(on_device(function, inputs, path), expected, strict=True):
                assert actual.dtype == torch.float32
                bound = ROUNDINGS * torch.finfo(torch.float32).eps * exact.abs().max().item()
                torch.testing.assert_close(actual.double(), exact, rtol=0, atol=bound)

    return check


@pytest.fixture
def check_extremes(variant, on_device):
    """Holds the kernels and the decomposition to eager float32, infinities and NaN included."""

    def check(function, inputs, kernels):
        expected = function(*(tensor.clone() for tensor in inputs))
        for path in (kernels, set()):
            torch.testing.assert_close(on_device(function, inputs, path), expected, equal_nan=True)

    return check
