"""Runs a computation with kernels, decomposed and in eager PyTorch, and compares the results."""

import pytest
import torch

import wholeop
from wholeop import _native

# A sum's rounding error follows the size of its terms, not of each result. So the bound is this
# many roundings of the largest result, which stays tight for tiny probabilities too. Bfloat16 is
# summed in float32, and so is rounded only where it is stored.
ROUNDINGS = {torch.float32: 32, torch.bfloat16: 2}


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
    and the gradients of the inputs at the positions in `wanted`, by default all floats."""

    def wrap(function, wanted=None):
        def run(gradient, *inputs):
            floats = [index for index, x in enumerate(inputs) if x.is_floating_point()]
            leaves = [inputs[index].requires_grad_() for index in wanted or floats]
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


def cast(tensors, dtype):
    return [x.to(dtype, copy=True) if x.is_floating_point() else x for x in tensors]


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request):
    return request.param


@pytest.fixture
def check_accuracy(select_variant, on_device):
    """Holds the decomposition, and the kernels of every variant, to eager PyTorch in float64."""

    def check(function, inputs, kernels, dtype=torch.float32):
        inputs = cast(inputs, dtype)
        expected = function(*cast(inputs, torch.float64))
        for name in [None, *_native.available_variants()]:
            if name:
                select_variant(name)
            results = on_device(function, inputs, kernels if name else set())
            for actual, exact in zip(results, expected, strict=True):
                assert actual.dtype == (dtype if exact.is_floating_point() else exact.dtype)
                bound = ROUNDINGS[dtype] * torch.finfo(dtype).eps * exact.abs().max().item()
                torch.testing.assert_close(
                    actual.to(exact.dtype),
                    exact,
                    rtol=0,
                    atol=bound if exact.is_floating_point() else 0,
                    msg=lambda text, name=name: f"{name or 'decomposed'}: {text}",
                )

    return check


@pytest.fixture
def check_extremes(variant, on_device):
    """Holds the kernels and the decomposition to eager float32, infinities and NaN included."""

    def check(function, inputs, kernels):
        expected = function(*(tensor.clone() for tensor in inputs))
        for path in (kernels, set()):
            torch.testing.assert_close(on_device(function, inputs, path), expected, equal_nan=True)

    return check
