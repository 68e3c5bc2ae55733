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


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, KINDS)))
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


LAYOUTS = {
    "plain": lambda x: x,
    "turned": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "repeated": lambda x: x[:1].expand_as(x),
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : x.size(-1) + 1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lookups_and_their_gradients(layout):
    def look_up(x, index):
        x, index = LAYOUTS[layout](x), LAYOUTS[layout](index)
        results = [torch.nn.functional.embedding(index, x[:, 1]), x[0, 0].gather(0, index[0, 0])]
        for dim in (0, 1, -1):
            results += [x.gather(dim, index), x.scatter_add(dim, index, x[:, 1:3, :4])]
            results += [x.select(dim, 1), x.select(dim, -1)]
        return results

    assert_parity(look_up, sample(3, 4, 5), torch.randint(3, (3, 2, 4)))


@pytest.mark.parametrize("place", [-1, 3])
def test_a_computed_place_out_of_range_is_refused(place):
    x = sample(2, 3).to(DEVICE)
    with pytest.raises(IndexError, match=f"index {place} "):
        x.gather(1, (x * 0 + place).long().T.contiguous().T).cpu()


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("values", [FLOATS, FLOATS[1:-3]], ids=["extreme", "finite"])
def test_losses_of_a_regression(values, reduction):
    def losses(x, y):
        functional = torch.nn.functional
        x, y = x[:, None].expand(-1, len(y)), y.expand(len(x), -1)
        return [
            functional.mse_loss(x, y, reduction=reduction),
            functional.smooth_l1_loss(x, y, reduction=reduction, beta=2),
            functional.huber_loss(x, y, reduction=reduction, delta=0.9),
        ]

    for index in range(3):
        assert_parity(lambda x, y, i=index: losses(x, y)[i], values, values)


def test_the_gradient_of_a_mean_square_overflows_no_sooner_than_eagers():
    x = torch.tensor([3e38, 1, 1, 1], device=DEVICE, requires_grad=True)
    torch.nn.functional.mse_loss(x, torch.zeros_like(x)).backward()
    assert torch.equal(x.grad.cpu(), x.detach().cpu() / 2)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_extremes_with_places_and_spreads(dim):
    x = torch.cat([FLOATS, FLOATS[1:-2], FLOATS[2:7]])[torch.randperm(24)].view(2, 3, 4)
    assert_same(lambda x: [*x.max(dim), *x.min(dim, keepdim=True), x.masked_fill(x > 0, 2)], x)
    assert_parity(
        lambda x: [x.std(dim), x.var(dim), x.std(), x.var(dim, correction=0)], x.clamp(-3, 3)
    )
    assert_parity(lambda x: [x.std(dim), x.var()], 1000 + sample(2, 3, 4), differentiate=False)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("bad", [-1e-30, 1.0000001, nan])
def test_a_bad_probability_is_refused(bad, side):
    both = torch.rand(2, 3, 4)
    both[side, 2, 3] = bad
    with pytest.raises(RuntimeError, match=("input", "target")[side]):
        torch.nn.functional.binary_cross_entropy(*both.to(DEVICE)).cpu()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (3, 5), (33, 47), (64, 64)])
def test_a_matrix_times_a_vector(shape, layout):
    def multiply(matrix, vector):
        return LAYOUTS[layout](matrix) @ LAYOUTS[layout](vector)

    assert_parity(multiply, sample(*shape), sample(shape[1]))
