"""Large calls are planned without being run."""

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE
from wholeop import _native

LAST = torch.channels_last


def offsets(x):
    return torch.zeros(2, dtype=torch.int32, device=x.device)


def places(x, *shape):
    return torch.zeros(shape, dtype=torch.long, device=x.device)


# Each has a function, and its operands' shapes for a size n that is a multiple of 8.
CASES = {
    "conv1d": (lambda x, w: F.conv1d(x, w, stride=2), lambda n: [(n, 4, n), (6, 4, 3)]),
    "conv2d": (F.conv2d, lambda n: [(2, 3, n, n), (5, 3, 3, 3), (5,)]),
    "conv2d, channels last": (
        lambda x, w: F.conv2d(x.contiguous(memory_format=LAST), w, padding=1, groups=2),
        lambda n: [(2, 4, n, n), (6, 2, 3, 3)],
    ),
    "conv_transpose3d": (
        lambda x, w: F.conv_transpose3d(x, w, stride=2),
        lambda n: [(1, 2, 3, n, n), (2, 3, 2, 2, 2)],
    ),
    "conv_tbc": (lambda *x: torch.conv_tbc(*x, 1), lambda n: [(n, n, 3), (5, 3, 4), (4,)]),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), lambda n: [(2, 3, n, n)]),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 7), lambda n: [(2, 3, n, n)]),
    "fractional_max_pool3d": (
        lambda x: F.fractional_max_pool3d(x, 2, output_ratio=0.5),
        lambda n: [(2, 3, 6, n, n)],
    ),
    "group_norm": (lambda x, w: F.group_norm(x, 3, w), lambda n: [(5, 6, n, n), (6,)]),
    "reflection_pad": (lambda x: F.pad(x, (3, 2, 1, 5), "reflect"), lambda n: [(2, n, n)]),
    "cropping_pad": (lambda x: F.pad(x, (-3, -4)), lambda n: [(n, n)]),
    "fold": (lambda x: F.fold(x, (x.shape[2], 3), (1, 3)), lambda n: [(n, 6, n)]),
    "unfold": (lambda x: x.unfold(1, 5, 2).sin(), lambda n: [(n, n)]),
    "glu": (F.glu, lambda n: [(n, n + 2)]),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 3), lambda n: [(1, 18, n, n)]),
    "slice_scatter": (lambda x, y: x.slice_scatter(y, 1, 1, 7, 2), lambda n: [(n, n), (n, 3)]),
    "mse_loss": (F.mse_loss, lambda n: [(n, n), (n, n)]),
    "multi_margin_loss": (lambda x: F.multi_margin_loss(x, places(x, len(x))), lambda n: [(n, n)]),
    "weight_norm": (torch._weight_norm, lambda n: [(n, n), (n, 1)]),
    "irfft": (lambda x: torch.fft.irfft(torch.fft.rfft(x)), lambda n: [(n, n)]),
    "solve_triangular": (
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=True),
        lambda n: [(n, n), (n, n + 8)],
    ),
    "geqrf": (lambda x: torch.geqrf(x.detach())[0], lambda n: [(n + 8, n)]),
    "grouped_mm": (
        lambda a, b: torch._grouped_mm(a.detach(), b.detach(), offsets(a)),
        lambda n: [(n, n), (2, n, n + 8)],
    ),
    "outer product": (torch.mm, lambda n: [(n, 1), (1, n)]),
    "bicubic": (
        lambda x: F.interpolate(x.contiguous(memory_format=LAST), scale_factor=1.5, mode="bicubic"),
        lambda n: [(n, 5, n // 8, 6)],
    ),
    "grid_sample": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        lambda n: [(2, 3, n, n + 8), (2, n + 8, 7, 2)],
    ),
    "prelu": (lambda x, w: F.prelu(x.mT, w), lambda n: [(n, n, 6), (6,)]),
    "logsigmoid": (F.logsigmoid, lambda n: [(n, n + 8)]),
    "huber_loss": (lambda x, y: F.huber_loss(x.mT, y, "none"), lambda n: [(n, n), (n, n)]),
    "pixel losses": (
        lambda x: F.nll_loss(x, places(x, 2, *x.shape[2:])),
        lambda n: [(2, 5, n, n + 8)],
    ),
    "upsampling": (
        lambda x, like: F.interpolate(x, size=(len(like), len(like))),
        lambda n: [(1, 2, 3, 3), (n,)],
    ),
}


def planned(name, size, device):
    function, shapes = CASES[name]
    leaves = [torch.ones(shape, device=device, requires_grad=True) for shape in shapes(size)]
    result = function(*leaves)
    found = [result]
    if result.requires_grad:
        gradients = torch.autograd.grad(result, leaves, torch.ones_like(result), allow_unused=True)
        found += [gradient for gradient in gradients if gradient is not None]
    return [
        (x.dtype, x.shape, [s for s, n in zip(x.stride(), x.shape, strict=True) if n > 1])
        for x in found
    ]


# The backward pass of that one runs the check of its windows.
@pytest.mark.parametrize("name", sorted(set(CASES) - {"fractional_max_pool3d"}))
def test_a_call_that_no_machine_could_run_is_planned(name):
    """Each has a tensor of at least 256 GiB."""
    with wholeop.options(strict=True):
        found = planned(name, 2**18, DEVICE)
    assert max(max(shape, default=0) for _, shape, _ in found) >= 2**15
    assert wholeop.metrics().executions == 0


@pytest.mark.parametrize("name", CASES)
def test_the_plan_of_a_large_call_has_eagers_types_and_strides(name):
    limit = _native.set_trial_limit(-1)
    try:
        with wholeop.options(strict=True):
            found = planned(name, 24, DEVICE)
    finally:
        _native.set_trial_limit(limit)
    assert found == planned(name, 24, "cpu")


@pytest.mark.parametrize("name", CASES)
def test_a_plan_for_new_sizes_has_eagers_types_and_strides(name):
    for size in (40, 56, 48):
        with wholeop.options(strict=True):
            assert planned(name, size, DEVICE) == planned(name, size, "cpu")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x: x / 2,
        F.hardswish,
        lambda x: F.interpolate(x, scale_factor=2),
        lambda x: F.interpolate(x, (1, 1), mode="bilinear"),
    ],
)
@pytest.mark.parametrize("shape", [(8, 400, 400, 1), (1100, 1, 1, 1000)])
def test_a_dimension_of_one_keeps_channels_last(function, shape):
    def strides(device):
        return function(torch.empty(shape, device=device).permute(0, 3, 1, 2)).stride()

    assert strides(DEVICE) == strides("cpu")


def test_new_sizes_that_eager_refuses_raise_its_error():
    def norm(channels, device):
        x = torch.ones(7, channels, 100, device=device)
        return torch.native_group_norm(x, None, None, 7, channels, 100, 5, 1e-5)

    norm(10, DEVICE)
    with pytest.raises(RuntimeError) as expected:
        norm(12, "cpu")
    with pytest.raises(RuntimeError) as found:
        norm(12, DEVICE)
    assert str(found.value) == str(expected.value)


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        (F.conv2d, [(4, 3, 512, 512), (5, 4, 3, 3)], torch.float32),
        (F.conv2d, [(4, 3, 512, 512), (5, 3, 3, 3), (6,)], torch.float32),
        (lambda x, w: F.conv2d(x, w, dilation=-1), [(4, 3, 512, 512), (5, 3, 3, 3)], torch.float32),
        (lambda x: F.avg_pool2d(x, 2), [(8, 3, 512, 512)], torch.int32),
        (lambda x, y: x.diagonal_scatter(y), [(2048, 1024), (1,)], torch.float32),
        (lambda x, y: x.put(places(x, 6), y), [(2048, 1024), (2, 4)], torch.float32),
        (F.glu, [(2048, 1024)], torch.int64),
        (torch.cholesky_solve, [(2048, 1024), (1024, 1024)], torch.float32),
        (lambda x, y: x.slice_scatter(y, 1, 0, 4), [(2048, 1024), (2048, 5)], torch.float32),
        (torch._grouped_mm, [(2, 1024, 1024), (2, 512, 1024)], torch.float32),
    ],
)
def test_a_large_call_that_eager_refuses_raises_its_error(function, shapes, dtype):
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(*(torch.ones(shape, dtype=dtype) for shape in shapes))
    with pytest.raises(expected.type) as found:
        function(*(torch.ones(shape, dtype=dtype, device=DEVICE) for shape in shapes))
    assert str(found.value) == str(expected.value)
