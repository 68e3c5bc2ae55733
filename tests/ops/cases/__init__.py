"""One module for each family of ops. A case is a function and its inputs: shapes or tensors.

A module's DIFFERENTIABLE cases are checked forward and backward, and its FORWARD ones forward only.
"""

import torch

from support import INF, NAN

SPECIAL = torch.tensor([NAN, -INF, -2.5, -1.0, -0.0, 0.0, 0.5, 1.0, 2.5, 30.0, INF])
POSITIVE = torch.linspace(0.1, 5, 12).view(3, 4)
WHOLE_NUMBERS = torch.arange(2000.0)
MASK = torch.tensor([[True, False, True, True], [False, False, True, False], [True] * 4])
INTEGERS = torch.tensor([[3, -7, 0, 12], [5, 5, -1, 2], [9, 0, 4, -3]])


def each(*names):
    return lambda *inputs: [getattr(torch, name)(*inputs) for name in names]
