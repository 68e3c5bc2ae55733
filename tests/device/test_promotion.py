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
