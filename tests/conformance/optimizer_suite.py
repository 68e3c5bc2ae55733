"""PyTorch's optim_db: parameters and state after a few steps, for each implementation."""

import functools
import random

import torch
from comparison import DEVICE, compare, copy_to, declared_tolerance
from torch.testing._internal.common_optimizers import optim_db

STEPS = 4


def cases(dtypes):
    for info in optim_db if torch.float32 in dtypes else ():
        for kind in ("single", *(k for k in ("foreach", "fused") if k in info.supported_impls)):
            yield info.name, torch.float32, kind, functools.partial(check, info, kind)


def train(info, settings, device, change=lambda tree: tree):
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator) for shape in [(4, 3), (2, 5)] * 2]
    *parameters, left, right = copy_to(change(drawn), device)
    optimizer = info.optim_cls([x.requires_grad_() for x in parameters], **settings)

    def closure():
        optimizer.zero_grad()
        loss = (parameters[0] - left).square().sum() + (parameters[1] * right).cos().sum()
        loss.backward()
        if info.only_supports_sparse_grads:
            for x in parameters:
                x.grad = x.grad.to_sparse()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)
    state = [optimizer.state[x] for x in parameters] if not info.step_requires_closure else []
    return parameters, [[held[key] for key in sorted(held)] for held in state]


def check(info, kind, limit):
    inputs = info.optim_inputs_func(device="cpu", dtype=torch.float32)
    for given in random.Random(info.name).sample(inputs, min(len(inputs), limit)):
        settings = dict(given.kwargs)
        if kind != "single":
            settings[kind] = True
        elif "foreach" in info.supported_impls:
            settings["foreach"] = False
        on_cpu = functools.partial(train, info, settings, "cpu")
        try:
            expected = on_cpu()
        except (RuntimeError, ValueError, AssertionError):  # The settings do not go together.
            continue
        declared = declared_tolerance(info, torch.float32)
        compare(train(info, settings, DEVICE), expected, on_cpu, declared)
