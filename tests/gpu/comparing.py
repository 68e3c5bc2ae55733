"""What the tests of the CUDA kernels share."""

import torch

import wholeop
from support import DEVICE, outputs_and_gradients, rotating

ATTENTION = ["scaled_dot_product_attention", "scaled_dot_product_attention_backward"]


def on_this_card(cases, salt):
    """All on a real one, and a rotating share on the simulated one."""
    return list(cases) if torch.cuda.is_available() else rotating(cases, salt)


def in_halves(*cases):
    others = on_this_card(cases, "float16")
    return [(*x, torch.bfloat16) for x in cases] + [(*x, torch.float16) for x in others]


def assert_near_eager_and_decomposition(function, inputs, kernels):
    expected = outputs_and_gradients(function, inputs, "cpu")
    assert_near(assert_near_decomposition(function, inputs, kernels), expected)


def assert_near_decomposition(function, inputs, kernels):
    torch.manual_seed(0)
    with wholeop.options(strict=True, kernels=False):
        decomposed = outputs_and_gradients(function, inputs, DEVICE)
    wholeop.reset_metrics()
    torch.manual_seed(0)
    with wholeop.options(strict=True):
        found = outputs_and_gradients(function, inputs, DEVICE)
    assert sorted(wholeop.metrics().kernels) == kernels, wholeop.metrics().declined
    assert_near(found, decomposed)
    return found


def assert_near(found, reference):
    """Within four roundings of the largest element. Float32 also shows the order of its sums."""
    for actual, wanted in zip(found, reference, strict=True):
        roundings = 4 if wanted.itemsize == 2 else 32
        tolerance = roundings * torch.finfo(wanted.dtype).eps * wanted.nan_to_num().abs().max()
        torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance.item(), equal_nan=True)
