"""rope and swiglu, and their gradients."""

import pytest
import torch
import torch.nn.functional as F

from support import INF, NAN, sample

pytestmark = pytest.mark.both_ways

ROPE = {"rope", "rope_backward"}
SWIGLU = {"swiglu", "swiglu_backward"}


def in_halves(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def in_pairs(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def packed_swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


@pytest.mark.parametrize("width", [2, 38, 128])
@pytest.mark.parametrize("rope", [in_halves, in_pairs])
def test_rope(rope, width, dtype, check_accuracy, with_gradients):
    function = with_gradients(lambda x, cos, sin: rope(x.transpose(1, 2), cos, sin), wanted=[0])
    shapes = [(2, 3, 70, width), (2, 70, 3, width), (2, 1, 70, width), (70, width)]
    check_accuracy(function, [sample(*shape) for shape in shapes], ROPE, dtype)


@pytest.mark.parametrize("shape", [(1,), (5, 37), (3, 40, 512)])
def test_swiglu(shape, dtype, check_accuracy, with_gradients):
    inputs = [sample(*shape), 3 * sample(*shape[:-1], 2 * shape[-1])]
    check_accuracy(with_gradients(packed_swiglu), inputs, SWIGLU, dtype)


def test_extremes(check_extremes, with_gradients):
    x = torch.tensor([INF, -INF, NAN, 0, 200, -200, 1, 2, 1, 1, 1, INF, 3, 3, NAN, -INF])
    check_extremes(with_gradients(packed_swiglu), [sample(8), x], SWIGLU)
    inputs = [x.flip(0), x, sample(16), sample(16)]
    check_extremes(with_gradients(in_halves, wanted=[0]), inputs, ROPE)
    check_extremes(with_gradients(in_pairs, wanted=[0]), inputs, ROPE)
