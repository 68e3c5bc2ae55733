"""Kernels divide their work in other ways for many threads. The bits must stay the same."""

from functools import partial

import pytest
import torch
from torch.nn import functional

pytestmark = pytest.mark.both_ways

ATTENTION = {"scaled_dot_product_attention", "scaled_dot_product_attention_backward"}
CONVOLUTION = {"convolution", "convolution_backward"}


def attention(**settings):
    return partial(functional.scaled_dot_product_attention, enable_gqa=True, **settings)


def windowed(query, key, value):
    places = torch.arange(query.size(2), device=query.device)
    behind = places[:, None] - places
    return attention(attn_mask=(behind >= 0) & (behind < 150))(query, key, value)


def head(x, weight):
    target = torch.arange(len(x), device=x.device) * 7
    return functional.cross_entropy(functional.linear(x, weight), target)


def padded(x, weight):
    return (x @ weight) * (torch.arange(len(x), device=x.device) % 100 < 60)[:, None]


def heads(queries, keys, length=330):
    return [(1, queries, length, 24), *[(1, keys, length, 24)] * 2]


CASES = {
    "a deep product": (torch.mm, [(70, 3001), (3001, 90)], {"mm"}),
    "a deep sum of products": (torch.addmm, [(70, 90), (70, 2000), (2000, 90)], {"mm", "addmm"}),
    "padding": (padded, [(900, 130), (130, 140)], {"mm"}),
    "a wide product": (torch.mm, [(300, 500), (500, 900)], {"mm"}),
    "few rows": (torch.mm, [(3, 1100), (1100, 700)], {"mm"}),
    "few columns": (torch.mm, [(700, 1100), (1100, 3)], {"mm"}),
    "attention": (attention(), heads(2, 2), ATTENTION),
    "causal attention": (attention(is_causal=True, dropout_p=0.2), heads(4, 2), ATTENTION),
    "a window": (windowed, heads(1, 1, 600), ATTENTION),
    "a head": (head, [(200, 64), (5000, 64)], {"linear_cross_entropy"}),
    "many tiles": (
        partial(functional.conv2d, padding=1),
        [(6, 40, 14, 14), (70, 40, 3, 3)],
        CONVOLUTION,
    ),
    "few tiles": (
        partial(functional.conv2d, padding=1),
        [(9, 70, 4, 4), (100, 70, 3, 3)],
        CONVOLUTION,
    ),
    "a stride": (
        partial(functional.conv2d, stride=2, padding=1),
        [(10, 24, 28, 28), (40, 24, 3, 3)],
        CONVOLUTION,
    ),
    "a large filter": (functional.conv2d, [(7, 3, 25, 25), (8, 3, 5, 5)], CONVOLUTION),
}


@pytest.mark.parametrize("name", CASES)
def test_the_bits_do_not_depend_on_the_threads(name, dtype, set_threads, with_gradients, on_device):
    function, shapes, kernels = CASES[name]
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    inputs.insert(0, torch.randn_like(function(*inputs)))
    results = []
    for threads in (1, 5, 64):
        set_threads(threads)
        torch.manual_seed(0)
        results.append(on_device(with_gradients(function), inputs, kernels))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
