"""Ops on a few elements, which the interpreter computes without ATen."""

import itertools
import operator
from math import inf, nan

import pytest
import torch

from support import DEVICE, assert_parity, sample

pytestmark = pytest.mark.interpreted

FLOATS = torch.tensor([-inf, -2.5, -0.0, 0.0, 1e-42, 0.1, 1, 3, 2.0**24, inf, nan])
INTEGERS = torch.tensor([-(2**63), -3, 0, 1, 3, 2**24 + 1, 2**62 + 1, 2**63 - 1])
BOOLS = torch.tensor([False, True])
KINDS = {"floats": FLOATS, "integers": INTEGERS, "bools": BOOLS}
TESTS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def assert_same(function, *inputs):
    assert_parity(function, *inputs, differentiate=False, rtol=2e-7, atol=0)


@pytest.mark.parametrize(("first", "second"), itertools.product(KINDS, KINDS))
def test_pairs_of_any_types(first, second):
    def compute(a, b):
        column = a[:, None]
        functions = [*TESTS, torch.logical_and, torch.logical_or, torch.maximum, torch.minimum]
        functions += [torch.add, torch.mul, lambda x, y: torch.where(x != 0, x, y)]
        return [f(x, y) for f in functions for x, y in ((column, b), (b, column), (a[1], b))]

    assert_same(compute, KINDS[first], KINDS[second])


@pytest.mark.parametrize("kind", KINDS)
def test_one_tensor_and_numbers(kind):
    def compute(x):
        results = [test(x, n) for test in TESTS for n in (0.1, 1, True, 2**24, 2**62)]
        results += [x.logical_not(), x.bool(), x.float(), x.sqrt(), x.log(), x.flip(0)[::2] > 0]
        if x.dtype == torch.bool:
            return [*results, ~x, x & x[:, None], x | True, x.long()]
        results += [x.clamp(-1, 2), x.clamp(2, -1), x.clamp(min=0.5), x.clamp(max=1), x.abs()]
        results += [x.clamp(x[:, None]), x.sub(x[:, None], alpha=3), x**2, x**1]
        return [*results, (x[:, None] + x).amax(0), x.max()]

    assert_same(compute, KINDS[kind])


@pytest.mark.parametrize("count", [5, 20_000])
def test_an_exponent_that_changes(count):
    for exponent in (2, 1, 3, 0.5, 2):
        assert_parity(lambda x, n=exponent: (x * 1) ** n, torch.rand(count) + 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.complex128])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_parts_in_any_layout_are_joined(dim, dtype):
    def join(x):
        return torch.cat([x, x.transpose(0, 2), x.narrow(dim, 1, 1), x[0].expand(3, 3, 3)], dim)

    assert_parity(join, sample(3, 3, 3).round().to(dtype), differentiate=False)


@pytest.mark.parametrize("bad", [-1e-30, nan])
def test_a_bad_parameter_of_a_distribution_is_refused(bad):
    good = torch.ones(3, 4)
    spoiled = good.index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(bad))
    with pytest.raises(RuntimeError, match="std"):
        torch.normal(good.to(DEVICE), spoiled.to(DEVICE)).cpu()
    for weights in (spoiled, spoiled.nan_to_num(inf) * inf, good * torch.tensor([[1], [0], [1]])):
        with pytest.raises(RuntimeError, match="probabilit"):
            torch.multinomial(weights.to(DEVICE).T.contiguous().T, 1).cpu()
