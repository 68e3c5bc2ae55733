"""The loops that the interpreter calls without a plan, in each variant."""

import itertools
from math import inf, nan

import pytest
import torch
from torch.nn.functional import binary_cross_entropy

import wholeop
from support import DEVICE, assert_parity, sample

pytestmark = [pytest.mark.interpreted, pytest.mark.usefixtures("variant")]

aten = torch.ops.aten
UNARY = [torch.neg, torch.relu, torch.tanh, torch.sigmoid, torch.exp, torch.reciprocal]
BINARY = [
    torch.add,
    lambda a, b: torch.sub(a, b, alpha=4),
    lambda a, b: torch.rsub(a, b, alpha=0.5),
    torch.mul,
    torch.div,
    aten.tanh_backward,
    aten.sigmoid_backward,
    lambda a, b: aten.threshold_backward(a, b, 0.5),
]
EDGES = [0.0, 1e-42, 1e-20, 0.5, 1, 9.5, 80, 87.5, 88.7, 95, 103, 200, 3e38, inf, nan]


def test_functions_are_within_a_few_roundings_over_their_whole_range():
    sizes = torch.cat([torch.logspace(-44, 2.1, 20_001), torch.linspace(0, 1, 5000)])
    x = torch.cat([sizes, -sizes])
    smallest = 2.0**-149
    for function in UNARY:
        found, exact = function(x.to(DEVICE)).cpu(), function(x.double()).float()
        if function is torch.sigmoid:
            exact[function(x) == 0] = 0  # Eager's power overflows first.
        torch.testing.assert_close(found, exact, rtol=4 * 2.0**-23, atol=smallest)


def test_extremes_and_the_signs_of_zeros_are_eagers():
    def compute(a, b):
        return [*(each(a) for each in UNARY), *(each(a, b) for each in BINARY)]

    edges = torch.tensor([*EDGES, *(-each for each in EDGES)])
    a, b = torch.cartesian_prod(edges, edges).T.contiguous()
    found = [each.cpu() for each in compute(a.to(DEVICE), b.to(DEVICE))]
    for place, (ours, eagers) in enumerate(zip(found, compute(a, b), strict=True)):
        # Whether a product is rounded before its sum depends on the instruction set, in eager too.
        is_fair = (
            b.abs() != 3e38 if place == len(UNARY) + 1 else torch.ones_like(a, dtype=torch.bool)
        )
        torch.testing.assert_close(
            ours[is_fair], eagers[is_fair], rtol=1e-6, atol=3e-45, equal_nan=True
        )
        assert torch.equal(ours[eagers == 0].signbit(), eagers[eagers == 0].signbit()), place


@pytest.mark.parametrize("side", [5, 191])
def test_operands_in_any_layout_and_results_in_their_place(side):
    def compute(a, b):
        ways = [
            lambda x: x,
            lambda x: x * 1,
            lambda x: (x * 1).T,
            lambda x: x[0] * 1,
            lambda x: x[:, :1] * 1,
            lambda x: (x[1, 1] * 1).expand_as(x),
        ]
        pairs = itertools.product(ways, ways)
        results = [torch.sub(first(a), second(b), alpha=2) for first, second in pairs]
        kept = a * 1
        return [*results, *(way(a).tanh() for way in ways), kept * kept, kept + b, kept, a, b]

    assert_parity(compute, sample(side, side), sample(side, side), differentiate=False)


def test_a_long_chain_keeps_what_is_read_later():
    def compute(x, y):
        kept = []
        for turn in range(12):
            x, y = (x * y + turn).tanh(), (y - x * 2) / 3
            kept += [x] if turn % 5 == 0 else []
        return [*kept, x + kept[0], (y[1:] * y[:-1]).exp(), y]

    assert_parity(compute, sample(30_001), sample(30_001), rtol=1e-4, atol=1e-4)


def test_the_bits_do_not_depend_on_the_threads(set_threads):
    x = (torch.randn(100_003) * 40).to(DEVICE)
    results = []
    for threads in (1, 7):
        set_threads(threads)
        results.append([function(x).cpu() for function in UNARY])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_the_callers_flushing_of_denormals_holds_on_all_threads(set_threads):
    set_threads(2)
    x = torch.full((1 << 20,), 1e-30).add_(0).to(DEVICE)
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        results = [(x * 1e-10 * 1e10).cpu() for _ in range(5)]
    finally:
        torch.set_flush_denormal(False)
    assert not torch.stack(results).any()


@pytest.mark.parametrize("shape", [(5,), (3, 1, 2), (16, 12, 12), (2, 70, 37), (1, 2048, 3)])
def test_logsumexp_along_any_dimension(shape):
    x = sample(*shape) * 20
    edges = torch.tensor([-inf, -3e38, -200, 0, 1e-3, 90, 3e38, inf, nan])
    for each in (x, x.transpose(0, -1), edges[torch.randint(9, shape)], x - inf):
        assert_parity(
            lambda x: [x.logsumexp(dim) for dim in range(x.dim())], each, differentiate=False
        )


def test_binary_cross_entropy_over_the_whole_range_of_probabilities():
    small = torch.cat([torch.logspace(-45, 0, 20_001), torch.tensor([0, -0.0, 1])])
    chances = torch.cat([small, 1 - small])
    for targets in (chances * 0, chances * 0 + 1, torch.rand_like(chances)):
        for reduction in ("none", "mean", "sum"):
            found, exact = (
                binary_cross_entropy(move(chances), move(targets), reduction=reduction)
                for move in (lambda x: x.to(DEVICE), torch.Tensor.double)
            )
            torch.testing.assert_close(found.cpu(), exact.float(), rtol=1e-6, atol=3e-45)
    assert wholeop.metrics().compiles == 0


def test_small_products_are_exact_in_any_layout():
    def products(a, b, bias):
        results = []
        for rows, depth, columns in itertools.product((1, 3, 7), (1, 16, 37), (1, 2, 19, 70)):
            lefts = [a[:rows, :depth], a.T[:rows, :depth], a[: 2 * rows : 2, : 2 * depth : 2]]
            rights = [b[:depth, :columns], b.T[:depth, :columns], b[0, 0].expand(depth, columns)]
            results += [torch.addmm(bias[:columns], x, y) for x in lefts for y in rights]
        return results

    a, b = torch.randint(-3, 4, (2, 80, 80)).float()
    assert_parity(products, a, b, b[3], differentiate=False, rtol=0, atol=0)
    assert wholeop.metrics().compiles == 0
