"""Calls that between them reach every entry of the catalogue."""

import functools
import importlib
import pkgutil

import cases
import torch
import torch.nn.functional as F

import wholeop
from support import DEVICE, sample


def gathered(table):
    found = {}
    for family in pkgutil.iter_modules(cases.__path__):
        for name, case in getattr(importlib.import_module(f"cases.{family.name}"), table).items():
            assert name not in found, f"two cases are named {name}"
            found[name] = case
    return found


DIFFERENTIABLE = gathered("DIFFERENTIABLE")
CASES = DIFFERENTIABLE | gathered("FORWARD")


def prepare(name, dtype=torch.float32):
    function, *inputs = CASES[name]
    tensors = [sample(*given) if isinstance(given, tuple) else given for given in inputs]
    return function, [x.to(dtype) if x.is_floating_point() else x for x in tensors]


def record_case(name, dtype=torch.float32):
    """Gives its outputs and gradients, which are pending."""
    function, inputs = prepare(name, dtype)
    leaves = [x.to(DEVICE).requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    if name in DIFFERENTIABLE:
        ends = [y for y in outputs if y.requires_grad]
        torch.autograd.backward(
            ends, [torch.linspace(-1, 2, y.numel()).view(y.shape).to(y) for y in ends]
        )
    return outputs + [x.grad for x in leaves if x.grad is not None]


def record_update(show):
    """``show`` gets the pending results of random ops and of AdamW."""
    x = sample(3, 5).to(DEVICE).requires_grad_()
    F.dropout(x).square().sum().backward()
    drawn = [torch.rand_like(x), torch.randn_like(x), torch.empty_like(x).bernoulli_()]
    optimizer = torch.optim.AdamW([x], lr=0.1)
    optimizer.state[x] = {
        "step": torch.tensor(2.0),
        "exp_avg": x.detach() / 3,
        "exp_avg_sq": x.detach().abs(),
    }
    # An optimizer's own hooks run before the one that ends the step.
    optimizer.register_step_post_hook(lambda *_: show(x, drawn))
    optimizer.step()


@functools.cache
def emitted_by_every_case():
    texts = [wholeop.stablehlo(record_case(name)) for name in CASES]
    record_update(lambda *tensors: texts.append(wholeop.stablehlo(*tensors)))
    return texts
