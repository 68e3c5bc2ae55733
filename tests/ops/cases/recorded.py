"""The composites whose decompositions are PyTorch's, and that no other family reaches."""

import torch

from cases import INTEGERS, POSITIVE, SPECIAL, each

aten = torch.ops.aten


def rearranged(x):
    diagonals = [x.diag_embed(1), x.diagonal(), x.diagonal_scatter(x[0, :3])]
    # Torch 2.11 has no trace of a half type.
    diagonals.append((x.float() if torch.__version__ < "2.12" else x).trace())
    return [*diagonals, torch.block_diag(x, x), x.roll(1, 1), x.rot90()]


def measured(x, y):
    norms = [aten.norm(x, 2, [1], False), aten.norm(x, 2, [1], False, dtype=x.dtype)]
    return [*norms, x.dist(y), aten._euclidean_dist(x, y), x.renorm(2, 0, 1.0)]


def made(x):
    shaped = {"dtype": x.dtype, "device": x.device}
    triangles = [f(3, 4, device=x.device) for f in (torch.tril_indices, torch.triu_indices)]
    return [torch.eye(2, 3, **shaped), torch.logspace(0, 1, 4, **shaped), *triangles]


DIFFERENTIABLE = {
    "rearranged": (rearranged, (3, 4)),
    "measured": (measured, (3, 4), (3, 4)),
    "of_probabilities": (
        lambda p: [p.logit(), torch.special.entr(p), (p + 1).mvlgamma(2)],
        POSITIVE / 6,
    ),
    "bilinear": (torch.nn.functional.bilinear, (2, 3), (2, 4), (5, 3, 4)),
}

FORWARD = {
    "addmm_activation": (torch._addmm_activation, (5,), (3, 4), (4, 5)),
    "infinities": (each("isneginf", "isposinf", "nan_to_num"), SPECIAL),
    "heaviside": (lambda x, y: [x.heaviside(y), x.narrow_copy(1, 1, 2)], (3, 4), (3, 4)),
    "isin_scalars": (lambda i: [torch.isin(5, i), torch.isin(i, 5)], INTEGERS),
    "made": (made, (1,)),
}
