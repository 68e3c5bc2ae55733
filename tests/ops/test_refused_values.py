"""Calls that eager refuses for the values in their tensors."""

import platform
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from support import DEVICE, INF, NAN, assert_parity, sample

pytestmark = pytest.mark.both_ways


def assert_both_raise(kind, message, function, *inputs):
    for device in ("cpu", DEVICE):
        with pytest.raises(kind, match=message):
            function(*(x.to(device) for x in inputs)).cpu()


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


def test_index_fill_checks_a_value_in_a_tensor():
    def fill(x, value):
        return x.index_fill(0, x[:1].long(), value)

    x = torch.tensor([0, 1], dtype=torch.int8)
    assert_parity(fill, x, torch.tensor(127))
    assert_both_raise(RuntimeError, "without overflow", fill, x, torch.tensor(128))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_floats_that_no_integer_holds_convert_as_in_eager(dtype):
    x = torch.tensor([NAN, INF, -INF, 3e9 + 512, -3e9, 1e19, 2**31, 70000.5, -1.5], dtype=dtype)
    integers = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
    assert_parity(lambda x: [x.to(each) for each in integers], x, differentiate=False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Elsewhere eager makes NaN class 0.")
def test_a_label_computed_from_nan_is_refused():
    def loss(x):
        return F.cross_entropy(x, (x[:, 0] * NAN).long())

    assert_both_raise(IndexError, "out of", loss, sample(3, 4))


@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_quantile_checks_levels_in_a_tensor(function):
    assert_parity(function, sample(9), torch.tensor([0, 0.3, 1]))
    for bad in (-0.01, 1.01, NAN):
        assert_both_raise(RuntimeError, "q values", function, sample(9), torch.tensor([0.5, bad]))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (torch.linalg.eigh, NAN),
        (torch.linalg.eigh, INF),
        (torch.linalg.eigvalsh, NAN),
        (lambda a: torch.linalg.eigh(a, out=(a.new_empty(0), a.new_empty(0))), NAN),
        (torch.linalg.svd, INF),
        (torch.linalg.pinv, INF),
        (torch.cholesky_inverse, 0),
        (torch.linalg.cholesky, NAN),
        (torch.linalg.inv, 0),
    ],
)
def test_linear_algebra_raises_at_the_call(function, bad):
    for device in ("cpu", DEVICE):
        with pytest.raises(torch.linalg.LinAlgError):
            function(torch.full((5, 5), bad, dtype=torch.float32).to(device))


def test_eigh_ignores_nan_in_the_other_triangle():
    a = sample(4, 4).masked_fill(torch.ones(4, 4).triu(1).bool(), NAN)
    assert_parity(torch.linalg.eigvalsh, a, differentiate=False)


def test_least_squares_of_values_that_are_not_finite():
    a, b = sample(5, 3), sample(5, 2)
    solve = partial(torch.linalg.lstsq, driver="gelsd")
    assert_both_raise(RuntimeError, None, lambda *x: solve(*x)[0], a, b * NAN)


def test_a_fill_that_overflows_a_half_type():
    assert_parity(lambda x: x.fill_(1e9), torch.zeros(1).half(), differentiate=False)
    assert_both_raise(RuntimeError, "overflow", lambda x: x.fill_(1e9), torch.zeros(2).half())


def test_a_negative_offset_of_a_bag():
    inputs = torch.tensor([0, 1]), sample(3, 2), torch.tensor([0, -1])
    assert_both_raise(IndexError, "out of range", partial(F.embedding_bag, mode="max"), *inputs)
