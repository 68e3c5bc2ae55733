"""The composites of current models, which no ATen op stands for."""

import functools

import torch

import current_layers as layers
from current_layers import and_gradients

KEYS, VALUES, GATES = (2, 5, 2, 4), (2, 5, 4, 3), (2, 5, 4)
CHOICES = torch.tensor([[0, 3], [3, 1], [0, 4]])


def stepped(optimizer, **settings):
    def step(weights, gradient):
        weights = weights.detach().clone()
        weights.grad = gradient.detach()
        made = optimizer([weights], **settings)
        # The hook that runs the program comes after the optimizer's own.
        type(made).step.__wrapped__(made)
        return weights

    return step


def clipped(*gradients):
    parameters = [torch.empty_like(each) for each in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.detach().clone()
    return torch.nn.utils.clip_grad_norm_(parameters, 0.5), *(each.grad for each in parameters)


DIFFERENTIABLE = {}

FORWARD = {
    "experts": (
        and_gradients(layers.experts),
        *((3, 4), CHOICES, (3, 2), (4, 6, 4), (4, 4, 3), (4, 6), (4, 4)),
    ),
    "causal_conv1d": (
        and_gradients(functools.partial(layers.causal_convolution, activation="silu")),
        *((2, 5, 3), (3, 4), (3,)),
    ),
    "gated_delta_rule": (and_gradients(layers.gated_delta_rule), KEYS, KEYS, VALUES, GATES, GATES),
    "mamba2_scan": (and_gradients(layers.mamba2_scan), VALUES, GATES, (4,), KEYS, KEYS, (4,)),
    "selective_scan": (
        and_gradients(layers.selective_scan),
        *((2, 5, 3), (2, 5, 3), (3, 4), (2, 5, 4), (2, 5, 4), (3,)),
    ),
    "linear_kl_div": (and_gradients(layers.divergence), (3, 4), (5, 4), (3, 2), (5, 2)),
    "rmsprop": (stepped(torch.optim.RMSprop, centered=True, momentum=0.5), (3, 4), (3, 4)),
    "adafactor": (stepped(torch.optim.Adafactor), (3, 4), (3, 4)),
    # Newton-Schulz steps round to bfloat16, which shows in a step of any size.
    "muon": (stepped(torch.optim.Muon, lr=1e-4), (3, 4), (3, 4)),
    "clip_grad_norm": (clipped, (3, 4), (5,)),
}
