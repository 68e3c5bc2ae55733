"""Arithmetic that eager refuses for the values in its tensors."""

import pytest
import torch

from support import DEVICE, INF, assert_parity


@pytest.mark.parametrize(
    ("dtype", "fitting", "overflowing"),
    [(torch.int8, -128, 128), (torch.half, -INF, 7e4), (torch.float, 2 + 0j, 1j)],
)
def test_masked_fill_checks_a_value_in_a_tensor(dtype, fitting, overflowing):
    def fill(x, value):
        return x.masked_fill(x > 0, value)

    x = torch.tensor([0, 1], dtype=dtype)
    assert_parity(fill, x, torch.tensor(fitting), differentiate=False)
    for device in ("cpu", DEVICE):
        with pytest.raises(RuntimeError, match="without overflow"):
            fill(x.to(device), torch.tensor(overflowing).to(device)).cpu()


def test_ldexp_in_place_cannot_grow():
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="broadcast shape"):
        x.ldexp_(x.expand(2, 3) + 1)


@pytest.mark.parametrize(
    "function",
    [torch.floor_divide, torch.fmod, torch.remainder, lambda a, b: a.div(b, rounding_mode="trunc")],
)
def test_an_integer_divisor_of_zero_raises(function):
    a = torch.tensor([4, 0, 2], device=DEVICE)
    for divisor in (a, 0):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            function(a, divisor).cpu()
