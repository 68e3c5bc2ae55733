"""The composites that only raising records."""

import torch
import torch.nn.functional as F


def rope(x, cos, sin):
    halves = torch.cat((-x[..., 2:], x[..., :2]), -1)
    neighbours = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return [x * cos.detach() + turned * sin.detach() for turned in (halves, neighbours)]


DIFFERENTIABLE = {
    "rope": (rope, (2, 3, 4), (3, 4), (3, 4)),
    "swiglu": (lambda gate, up: F.silu(gate) * up, (3, 4), (3, 4)),
}

FORWARD = {}
