"""The interpreter's tensors lie in other ways than eager's did, and are copied only if need be."""

import itertools

import pytest
import torch
from torch.nn import functional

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
