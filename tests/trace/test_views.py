"""Views and aliasing behave as on the CPU, across syncs."""

import random

import pytest
import torch

import wholeop
from support import DEVICE, assert_parity, sample


def random_view(rng, x):
    dim = rng.randrange(x.dim()) if x.dim() else None
    kind = rng.choice(["permute", "slice", "select", "reshape", "unsqueeze", "diagonal"])
    if dim is None or kind == "unsqueeze":
        return x.unsqueeze(0)
    if kind == "permute":
        return x.permute(rng.sample(range(x.dim()), x.dim()))
    if kind == "slice":
        start = rng.randrange(x.size(dim))
        return x[(slice(None),) * dim + (slice(start, None, rng.randint(1, 3)),)]
    if kind == "select":
        return x.select(dim, rng.randrange(x.size(dim)))
    if kind == "diagonal" and x.dim() > 1:
        return x.diagonal()
    return x.reshape(rng.choice([size for size in (1, 2, 3, 5) if x.numel() % size == 0]), -1)


def random_program(seed, device):
    rng = random.Random(seed)
    base = torch.arange(60.0).view(3, 4, 5).permute(rng.sample(range(3), 3)).to(device)
    tensors, seen = [base], []
    for step in range(25):
        x = rng.choice(tensors)
        action = rng.choice(["view"] * 5 + ["add", "fill", "copy", "compute", "read", "sync"])
        if action == "view":
            tensors.append(random_view(rng, x))
        elif action == "add":
            x.add_(step)
        elif action == "fill":
            x.fill_(-step)
        elif action == "copy":
            x.copy_(torch.arange(x.numel()).view(x.shape))
        elif action == "compute":
            seen.append(x * 2)
        elif action == "read":
            seen.append(x.to("cpu", copy=True))
        else:
            wholeop.sync()
    # Negating makes the device, not the host, take each view.
    results = [-x for x in tensors] + seen
    wholeop.sync()
    return [x.cpu() for x in results + tensors]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    with wholeop.options(strict=True):
        found = random_program(seed, DEVICE)
    torch.testing.assert_close(found, random_program(seed, "cpu"), rtol=0, atol=0)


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
