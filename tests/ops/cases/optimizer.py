"""The fused optimizer steps and GradScaler's ops, as torch.optim and torch.amp call them."""

import torch

from support import INF, NAN

SHAPE = (3, 4)


def copies(*tensors):
    return [tensor.detach().clone() for tensor in tensors]


def scaler_states(like):
    """No scaler, one that found nothing, and one that found an overflow."""
    scale = like.new_full((), 3.0)
    return [{}] + [{"grad_scale": scale, "found_inf": like.new_full((), x)} for x in (0, 1)]


def adam(*inputs):
    results = []
    for step in (torch._fused_adam_, torch._fused_adamw_):
        for flag, scaler in zip((True, False, True), scaler_states(inputs[0]), strict=True):
            param, grad, average, square, largest = copies(*inputs)
            lists = [param], [grad], [average], [square.abs_()], [largest.abs_()] * flag
            settings = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "weight_decay": 0.3, "eps": 1e-3}
            step(*lists, [param.new_full((), 3)], amsgrad=flag, maximize=flag, **settings, **scaler)
            results += [param, grad, average, square, largest]
    return results


def sgd(*inputs):
    results = []
    for momentum, nesterov, first in [(0, 0, 0), (0.9, 0, 0), (0.9, 1, 0), (0.9, 1, 1)]:
        for scaler in scaler_states(inputs[0]):
            param, grad, buffer = copies(*inputs)
            flags = {
                "nesterov": bool(nesterov),
                "is_first_step": bool(first),
                "maximize": not first,
            }
            settings = {"lr": 0.1, "momentum": momentum, "dampening": 0.2, "weight_decay": 0.3}
            buffers = [buffer] if momentum else []
            torch._fused_sgd_([param], [grad], buffers, **flags, **settings, **scaler)
            results += [param, grad, buffer]
    return results


def adagrad(*inputs):
    results = []
    for maximize, scaler in zip((True, False, True), scaler_states(inputs[0]), strict=True):
        param, grad, total = copies(*inputs)
        settings = {"lr": 0.1, "lr_decay": 0.5, "weight_decay": 0.3, "eps": 1e-3}
        lists = [param], [grad], [total.abs_()], [param.new_full((), 3)]
        torch._fused_adagrad_(*lists, maximize=maximize, **settings, **scaler)
        results += [param, grad, total]
    return results


def unscale(x):
    results = []
    for extreme, found_before in [(1e38, 0), (1.0, 1), (INF, 0), (-INF, 0), (NAN, 0)]:
        grads = [*copies(x, x), x.detach().bfloat16(), x.new_empty(0)]
        grads[1][1, 2] = extreme
        found = x.new_full((1,), found_before)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, found, x.new_full((), 8))
        results += [*grads, found]
    return results


def update_scale(x):
    results = []
    for start, streak, found in [(8, 0, 0), (8, 2, 0), (8, 2, 1), (8, 1, 2), (3e38, 2, 0)]:
        scale, tracker = x.new_full((1,), start), x.new_full((), streak, dtype=torch.int32)
        returned = torch._amp_update_scale_(scale, tracker, x.new_full((), found), 1.7, 0.3, 3)
        results += [returned, scale, tracker]
    return results


DIFFERENTIABLE = {}

FORWARD = {
    "fused_adam": (adam, *[SHAPE] * 5),
    "fused_sgd": (sgd, *[SHAPE] * 3),
    "fused_adagrad": (adagrad, *[SHAPE] * 3),
    "amp_unscale": (unscale, SHAPE),
    "amp_update_scale": (update_scale, (1,)),
}
