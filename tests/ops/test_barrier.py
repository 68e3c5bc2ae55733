"""The optimization barrier that users ask for."""

import pytest
import torch

import wholeop
from support import DEVICE
from wholeop._device import own_calls


@pytest.mark.both_ways
def test_values_pass_unchanged():
    x = torch.arange(6.0).view(2, 3).to(DEVICE)
    held = [x, (x + 1).T, x > 2, torch.full((2,), 7, device=DEVICE), x]
    own_calls.record("optimization_barrier", [("tensors", each) for each in held], {}, held)
    assert ":5 = stablehlo.optimization_barrier" in wholeop.stablehlo(held)
    held[1].mul_(2)
    assert [each.tolist() for each in held[:4]] == [
        [[0, 1, 2], [3, 4, 5]],
        [[2, 8], [4, 10], [6, 12]],
        [[False] * 3, [True] * 3],
        [7, 7],
    ]
