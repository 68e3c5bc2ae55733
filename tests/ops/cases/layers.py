"""Activations, recurrent cells, losses, bags of embeddings and distances."""

import torch
import torch.nn.functional as F

from cases import SPECIAL

KINKS = torch.tensor([-3.0, -1.0, 0.0, 1.0, 3.0, 6.0, -0.3, 2.2, -90.0, 90.0])
ACTIVATIONS = (
    F.elu,
    F.selu,
    F.relu6,
    F.hardtanh,
    F.leaky_relu,
    F.softplus,
    F.hardsigmoid,
    F.hardswish,
    F.mish,
    F.logsigmoid,
    lambda x: F.threshold(x, 1, -2),
    lambda x: F.softplus(x, 2, 3),
    lambda x: F.celu(x * 1, 0.7, inplace=True),
)


def activations(x):
    return [function(x) for function in ACTIVATIONS]


def cells(x, h, w, b):
    return [
        *torch.lstm_cell(x, (h, x), w, w.flip(0), b, b * 2),
        torch.gru_cell(x, h, w[:9], w[3:], b[:9], b[3:]),
    ]


DIFFERENTIABLE = {
    "activations": (activations, KINKS),
    "gated_activations": (lambda x, w: [F.glu(x, 0), F.glu(x), F.prelu(x, w)], (2, 3, 4), (3,)),
    "recurrent_cells": (cells, (2, 3), (2, 3), (12, 3), (12,)),
}

FORWARD = {
    "special_activations": (activations, SPECIAL),
}
