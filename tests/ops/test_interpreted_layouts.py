"""The interpreter's tensors lie in other ways than eager's did, and are copied only if need be."""

import itertools
import random

import pytest
import torch
from torch.nn import functional

import wholeop
from support import DEVICE, assert_parity, sample

pytestmark = pytest.mark.interpreted


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
def test_large_copies_in_every_order(dtype):
    def copies(x):
        views = [x.permute(order) for order in itertools.permutations(range(4))]
        views += [x[:, 1:, ::2].mT, x[:, :1].expand_as(x).mT]
        part = torch.zeros_like(x)
        part[:, 2:11, :, 1:10].copy_(x[:, :9, :, :9].transpose(1, 3))
        return [part, *(view.reshape(-1) for view in views)]

    x = torch.randint(200, (3, 70, 9, 67)).to(dtype)
    found = [each.cpu() for each in copies(x.to(DEVICE))]
    torch.testing.assert_close(found, copies(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.pad(x, (1, 0, 2, -1)),
        lambda x: functional.pad(x, (0, 0, 0, 0)).add_(1) + x,
        lambda x: functional.pad(x, (1, 1, 1, 1), "reflect"),
        lambda x: functional.avg_pool2d(x, 2),
        lambda x: functional.adaptive_max_pool2d(x, 3),
        lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
        lambda x: functional.pixel_shuffle(x, 2),
        lambda x: functional.group_norm(x.double(), 2).float(),
        lambda x: functional.batch_norm(x.double(), None, None, training=True).float(),
    ],
)
def test_ops_on_channels_last_beside_a_kernel(function):
    def network(x, weight):
        x = x.contiguous(memory_format=torch.channels_last)
        return function(functional.conv2d(x, weight))

    assert_parity(network, sample(2, 3, 7, 6), sample(8, 3, 2, 2) / 4)


@pytest.mark.parametrize("seed", range(4))
def test_any_view_of_a_copy_that_was_never_made(seed):
    def views(device):
        rng = random.Random(seed)
        x = torch.arange(240.0).view(2, 3, 4, 10).to(device)
        for _ in range(25):
            source = rng.choice([x, x[:, :1].expand_as(x), x[..., 1::2]])
            base = source.permute(rng.sample(range(4), 4)).contiguous()
            steps = [0, *base.stride(), *base.stride(), 2, 5, base.stride(0) + 1]
            for _ in range(6):
                sizes, strides = rng.choices([1, 2, 3], k=3), rng.choices(steps, k=3)
                reach = sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
                if reach < base.numel():
                    yield base.as_strided(sizes, strides, rng.randrange(base.numel() - reach)) + 1
            yield base.view(-1)[3:] + 1

    found = list(views(DEVICE))
    wholeop.sync()
    torch.testing.assert_close([each.cpu() for each in found], list(views("cpu")), rtol=0, atol=0)


def copies_in(function, x):
    x = x.to(DEVICE)
    with torch.profiler.profile() as profile:
        results = function(x)
        wholeop.sync()
    torch.testing.assert_close([each.cpu() for each in results], function(x.cpu()))
    parents = [event.cpu_parent for event in profile.events() if event.name == "aten::copy_"]
    return sum(parent is not None and parent.name == "wholeop::run" for parent in parents)


def test_the_parts_of_a_packed_projection_are_not_copied():
    def parts(x):
        packed = (x + 1).permute(2, 0, 1, 3).contiguous()
        return [part.view(16, 8, 4, 16).sum(0) for part in packed]

    assert copies_in(parts, sample(16, 8, 3, 64)) == 0


def test_a_copy_serves_all_the_views_that_need_it():
    def sums(x):
        turned = (x + 1).transpose(0, 1).contiguous()
        return [turned.view(-1, width).sum(1) for width in (4, 8, 16)]

    assert copies_in(sums, sample(16, 24, 64)) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32], ids=str)
@pytest.mark.parametrize(
    "pads",
    [(1, 2), (0, 0, 3, 0), (2, 0, 1, 3), (-1, -2, -3, 0, 0, -1), (1, 1, 0, 0, 1, 1), (-1, 2)],
)
def test_padding_and_cropping(pads, dtype):
    def pad(x):
        return [functional.pad(each * 1, pads, value=-2.5) for each in (x, x.mT, x[0, :, :4, :4])]

    assert_parity(pad, sample(2, 70, 21, 22, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_of_parts_are_summed_in_place(dtype):
    def parts(x):
        y = x * 2
        return [y[0], y[:, -1], y[..., 3:-2:3], y[:, 5:], y[2], y[:, :0], y.mT.contiguous()]

    assert_parity(parts, sample(3, 64, 64, dtype=dtype))


@pytest.mark.parametrize("alpha", [1, 2])
def test_a_padded_slice_leaves_the_other_addend_as_it_is(alpha):
    def sums(x):
        def padded():
            return torch.ops.aten.select_backward(x[0], x.shape, 0, 1)

        kept = x + 1
        return [
            kept,
            kept.add(padded(), alpha=alpha),
            padded().add(x, alpha=alpha),
            padded() + x.mT,
        ]

    assert_parity(sums, sample(3, 64, 64), differentiate=False)
