"""What XLA's partitioner gets wrong by itself."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, INF, NAN, assert_parity, sample


def under_each_split(function, *given, **tolerances):
    """Splits one or two dimensions of the first tensor, in one program."""
    rank = given[0].dim()
    specs = [
        [{first: "a", second: "b"}.get(dim) for dim in range(rank)]
        for first, second in itertools.combinations(range(rank + 1), 2)
    ]

    def all_of_them(*copies):
        results = []
        for i, spec in enumerate(specs):
            x, *rest = copies[i * len(given) : (i + 1) * len(given)]
            if not x.is_cpu:
                wholeop.shard(x, wholeop.Mesh({"a": 2, "b": 2}), spec)
            made = function(x, *rest)
            results += made if isinstance(made, tuple) else [made]
        return results

    assert_parity(all_of_them, *given * len(specs), **tolerances)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda x, w: F.conv2d(x, w[:, :2], stride=2, groups=2),
        lambda x, w: F.conv_transpose2d(x, w, stride=2, padding=1),
    ],
    ids=["padded", "grouped", "transposed"],
)
def test_convolutions(function):
    with wholeop.options(kernels=False):
        under_each_split(function, sample(2, 4, 8, 8), sample(4, 4, 3, 3), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_extremes_keep_a_nan_from_any_shard(dtype):
    x = torch.cat([sample(4, 4).fill_diagonal_(NAN), -sample(2, 4).abs(), sample(2, 4)]).to(dtype)
    x[6, 1], x[7, 2] = INF, -INF

    def extremes(x):
        x = x.detach()
        into = torch.zeros_like(x[:, :1]), 1, torch.zeros_like(x, dtype=torch.int64), x
        return (
            *(x.max(), x.min(), x.amax(1), x.amin(1), x.argmax(1), x.norm(INF, 1)),
            *(torch.scatter_reduce(*into, kind) for kind in ("amax", "amin")),
        )

    under_each_split(extremes, x)


@pytest.mark.parametrize(("count", "dim"), [(3, 1), (3, 0), (1, 1), (2, 1)])
def test_a_gradient_that_is_scattered_from_an_odd_count(count, dim):
    under_each_split(lambda x: x.topk(count, dim).values, sample(4, 6))


def test_a_mean_loss_whose_sum_overflows():
    logits, target = torch.tensor([[0.0, 40.0]]).repeat(2048, 1), torch.zeros(2048).long()
    split = wholeop.shard(logits.to(DEVICE, torch.float16), wholeop.Mesh({"a": 2}), ["a"])
    assert F.cross_entropy(split, target.to(DEVICE)).item() == 40
