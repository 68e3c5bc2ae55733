"""Views and aliasing behave as on the CPU, across syncs."""

import pytest
import torch
from view_programs import aliasing_program, check, gradient_program

import wholeop
from support import DEVICE, assert_parity, sample


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    check(aliasing_program, seed, rtol=0, atol=0)


# The gradient through a view that overlaps itself divides by counts, so it is not exact.
@pytest.mark.parametrize("seed", range(3))
def test_random_gradients(seed):
    check(gradient_program, seed, rtol=1e-13, atol=0)


def write_through(view):
    def function(x):
        view(x).fill_(1)
        return x + 0

    return function


VIEWS = {
    "as_strided": lambda x: x.view(-1)[4:].as_strided((2, 3), (5, 2)),
    "overlapping": lambda x: x.view(-1).unfold(0, 4, 3),
    "wrapping_rows": lambda x: x.view(-1)[3:21].view(3, 6)[:, 1:5],
    "expanded": lambda x: x[1, :, None].expand(2, 6, 3),
    "same_width": lambda x: x.view(torch.int32)[1:3],
    "narrower": lambda x: x.view(torch.uint8)[:, 2::5],
    "wider": lambda x: x.view(torch.int64)[::2],
}


@pytest.mark.parametrize("name", VIEWS)
def test_unusual_views(name):
    x = sample(4, 6)
    assert_parity(lambda x: VIEWS[name](x) * 1, x, differentiate=False, rtol=0, atol=0)
    assert_parity(lambda x: write_through(VIEWS[name])(x).view(torch.int32), x, differentiate=False)


def test_a_bool_write_leaves_the_other_bytes():
    function = write_through(lambda x: x.view(torch.bool)[1])
    assert_parity(function, sample(4, 6, dtype=torch.uint8))


def test_complex_views():
    def function(x):
        torch.view_as_complex(x)[1].fill_(2 - 3j)
        return x + 0, torch.view_as_complex(x).T.clone()

    assert_parity(function, sample(3, 4, 2), differentiate=False)


def test_resize_keeps_the_contents():
    x = torch.arange(6.0, device=DEVICE).view(2, 3).T.contiguous().T
    flat = x.as_strided((6,), (1,))
    x.resize_(4, 3)
    assert x.view(-1)[:6].tolist() == flat.tolist() == [0, 3, 1, 4, 2, 5]


def test_channels_last_costs_no_transpose():
    x = sample(2, 3, 4, 5).to(DEVICE, memory_format=torch.channels_last)
    y = x.exp() + x
    assert y.stride() == x.stride()
    assert "transpose" not in wholeop.stablehlo(y)


def test_a_small_view_of_a_large_storage_is_read_alone():
    x = sample(600, 600)
    assert x.to(DEVICE)[7, 5:9].tolist() == x[7, 5:9].tolist()
    assert wholeop.metrics().executions == 1


def test_writes_that_eager_refuses():
    x = torch.zeros(4, device=DEVICE)
    with pytest.raises(RuntimeError, match="single memory location"):
        x.expand(2, 4).add_(1)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    assert x.tolist() == [0] * 4
