"""Type promotion among tensors, 0-dim tensors on either device, empty tensors and numbers."""

import itertools
import operator

import pytest
import torch

import wholeop
from support import DEVICE, INF, NAN

DTYPES = [torch.bool, torch.uint8, torch.int32]
DTYPES += [torch.float16, torch.bfloat16, torch.float64]
OPS = {
    "add": operator.add,
    "divide": operator.truediv,
    "in_place": lambda a, b: operator.imul(a.clone() if torch.is_tensor(a) else a, b),
    "where": lambda a, b: torch.where(a != b, a, b),
}


def operands(device):
    """Vectors, and what may stand beside them."""
    vectors = [torch.tensor([0, 1, 3, 200]).to(dtype) for dtype in DTYPES[:3]]
    vectors += [torch.tensor([NAN, -INF, -0.0, 2.5], dtype=dtype) for dtype in DTYPES[3:]]
    scalars = [torch.tensor(3), torch.tensor(1.5, dtype=torch.float64)]
    others = [x.to(device) for x in (*scalars, torch.empty(0, 1), torch.empty(0, 1).long())]
    return [x.to(device) for x in vectors], [*others, *scalars, True, 300, 0.5]


def outcomes(op, device):
    vectors, others = operands(device)
    pairs = [*itertools.combinations(vectors, 2), *itertools.product(vectors[1::2], others)]
    pairs += [*itertools.product(others[:2], others)]
    results = []
    for a, b in pairs:
        try:
            results.append(op(a, b))
        except NotImplementedError:
            raise
        except RuntimeError:
            results.append(None)
    wholeop.sync()
    return results


@pytest.mark.parametrize("name", OPS)
def test_promotion(name):
    with wholeop.options(strict=True):
        found = outcomes(OPS[name], DEVICE)
    torch.testing.assert_close(
        found, outcomes(OPS[name], "cpu"), check_device=False, equal_nan=True
    )


UNSIGNED = {
    "add": operator.add,
    "subtracted_from": lambda x, n: n - x,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "remainder": operator.mod,
    "less": operator.lt,
    "xor": operator.xor,
    "clamp": lambda x, n: x.clamp(max=n),
    "masked_fill": lambda x, n: x.masked_fill(x == 0, n),
    "alpha": lambda x, n: x.add(x, alpha=n),
    "host_tensor": lambda x, n: x * torch.tensor(n, dtype=torch.uint64),
}


@pytest.mark.both_ways
@pytest.mark.parametrize("name", UNSIGNED)
def test_integers_that_no_int64_holds(name):
    dtypes = [torch.float32, torch.float64, torch.int64, torch.uint64]
    compared = 0
    for dtype, number in itertools.product(dtypes, [2**63, 2**64 - 3]):
        x = torch.tensor([-3, 0, 1, 7]).to(dtype)
        try:
            expected = UNSIGNED[name](x, number)
        except RuntimeError:
            continue
        with wholeop.options(strict=True):
            actual = UNSIGNED[name](x.to(DEVICE), number).cpu()
        torch.testing.assert_close(actual, expected, rtol=2e-7, atol=0)
        compared += 1
    assert compared >= 2
