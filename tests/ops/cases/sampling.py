"""What random ops give whatever they draw. test_sampling.py checks their distributions."""

import torch
import torch.nn.functional as F

from cases import MASK, POSITIVE

SHAPES = torch.tensor([0.01, 0.5, 1, 3, 7.5, 9, 30, 200])


def certain_values(x, mask):
    sure = mask.to(x.dtype)
    return [
        sure.bernoulli(),
        torch.empty_like(x).bernoulli_(sure[0]),
        torch.normal(x, 0.0),
        torch.normal(2.0, x * 0),
        torch.normal(x, x[0] * 0),
        torch.randint_like(x, -3, -2),
        torch.empty_like(x).random_(1),
        torch.randperm(5, device=x.device).sort().values,
        sure[1].multinomial(3, replacement=True),
        sure[0].multinomial(3).sort().values,
        torch.poisson(x * 0),
        torch.binomial(x.ceil(), sure),
        torch._sample_dirichlet(x).sum(1),
        F.rrelu(x - 2, 0.25, 0.25, training=True),
    ]


def supports(x):
    return [
        torch.empty_like(x).exponential_() > 0,
        torch.empty_like(x).log_normal_() > 0,
        torch.empty_like(x).geometric_(0.3) >= 1,
        torch.empty_like(x).cauchy_().isfinite(),
        torch.empty_like(x).random_() >= 0,
        torch._standard_gamma(x) > 0,
    ]


def gamma_gradients(shapes):
    ratios = torch.tensor([[0.01], [0.5], [0.95], [1.3], [3]], device=shapes.device)
    return torch._standard_gamma_grad(shapes.expand(5, -1), shapes * ratios)


DIFFERENTIABLE = {}

FORWARD = {
    "certain_random_values": (certain_values, POSITIVE, MASK),
    "random_supports": (supports, POSITIVE),
    "gamma_gradients": (gamma_gradients, SHAPES),
}
