"""What a mixture of experts calls."""

import torch

from support import NAN

# A group of several tiles, an empty one, and one whose tile would reach past the end.
ENDS = torch.tensor([19, 19, 22, 24], dtype=torch.int32)


def grouped(rows, stack, ends):
    """All four forms. A NaN stays in its group."""
    rows = rows.detach().clone()
    rows[20, 1] = NAN
    return [
        torch._grouped_mm(rows, stack, ends),
        torch._grouped_mm(stack.mT, rows.T, ends),
        torch._grouped_mm(rows.T, rows.cos(), ends),
        torch._grouped_mm(stack, stack.mT),
        torch._grouped_mm(rows[:0], stack, ends * 0),
    ]


DIFFERENTIABLE = {}

FORWARD = {"grouped_mm": (grouped, (24, 4), (4, 4, 8), ENDS)}
