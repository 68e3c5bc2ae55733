"""Which kernel runs, in which variant and on which threads."""

import subprocess
import sys

import pytest
import torch
from torch.nn import functional

import wholeop
from wholeop import _native

OPS = {
    "gelu": functional.gelu,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
}

# More independent, threaded kernels than the pool has threads.
CONCURRENT_KERNELS = """
import os, torch, wholeop

count = 2 * min(os.cpu_count(), 32) + 4
inputs = torch.randn(count, 128, 1024)
expected = inputs.softmax(-1)
inputs = [x.to("wholeop") for x in inputs]
for _ in range(20):
    wholeop.reset_metrics()
    outputs = [x.softmax(-1) for x in inputs]
    wholeop.sync(wait=True)
    assert wholeop.metrics().executions == 1
    assert wholeop.metrics().kernels == {"softmax": count}
torch.testing.assert_close(torch.stack([output.cpu() for output in outputs]), expected)
"""


@pytest.mark.parametrize("name", OPS)
def test_float64_is_declined_with_a_reason(name, with_gradients):
    function = with_gradients(OPS[name])
    gradient, x = torch.randn(2, 5, 7, dtype=torch.float64)
    with wholeop.options(kernels=True, strict=True):
        wholeop.reset_metrics()
        actual = [result.cpu() for result in function(gradient.to("wholeop"), x.to("wholeop"))]
    metrics = wholeop.metrics()
    assert not metrics.kernels
    for composite in (name, f"{name}_backward"):
        assert "must be tensor<5x7xf32>, got tensor<5x7xf64>" in metrics.declined[composite]
    torch.testing.assert_close(actual, function(gradient, x))


@pytest.mark.parametrize("name", OPS)
def test_empty_tensors_reach_no_kernel(name):
    with wholeop.options(kernels=True, strict=True):
        wholeop.reset_metrics()
        assert OPS[name](torch.empty(0, 7).to("wholeop")).cpu().shape == (0, 7)
    assert not wholeop.metrics().kernels


def test_threaded_sums_repeat_bit_for_bit(variant, with_gradients, on_device):
    function = with_gradients(lambda x, *parameters: functional.layer_norm(x, [257], *parameters))
    inputs = [*torch.randn(2, 2051, 257), *torch.randn(2, 257)]
    kernels = {"layer_norm", "layer_norm_backward"}
    first = on_device(function, inputs, kernels)
    for _ in range(10):
        torch.testing.assert_close(on_device(function, inputs, kernels), first, rtol=0, atol=0)


def test_kernels_that_run_at_once_do_not_deadlock():
    # A process of its own, since nothing can interrupt a deadlocked one.
    subprocess.run([sys.executable, "-c", CONCURRENT_KERNELS], check=True, timeout=300)


def test_selecting_a_variant_changes_the_code_that_runs(select_variant, on_device):
    x = torch.randn(64, 1000)
    variants = _native.available_variants()
    results = set()
    for name in variants:
        select_variant(name)
        assert _native.active_variant() == name
        [output] = on_device(lambda x: [x.softmax(-1)], [x], {"softmax"})
        results.add(output.numpy().tobytes())
    # Variants differ in vector width or in fusing multiplies and adds, so they round differently.
    assert len(results) == len(variants)
    assert variants[-1] == "portable"


def test_an_unknown_variant_is_refused_with_the_choices():
    before = _native.active_variant()
    with pytest.raises(ValueError, match=r"'mmx' is not available.*portable"):
        _native.select_variant("mmx")
    assert _native.active_variant() == before
