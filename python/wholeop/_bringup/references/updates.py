"""Updates, by one step of the optimizer in torch.optim."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from wholeop._bringup.references.uses import Use


def _step(use: Use, kind: Any, state: Sequence[str], **settings: Any) -> list[Any]:
    """``state`` names the operands that the optimizer keeps. A count has this step in it."""
    use = use.widened()
    scale, has_overflowed = use.given.get("grad_scale"), use.given.get("found_inf") == 1
    if has_overflowed:
        return [use.given[name] for name in use.all_results]
    parameter = use.param.clone()
    parameter.grad = (use.grad if scale is None else use.grad / scale).to(
        parameter.dtype, copy=True
    )
    grad = parameter.grad.clone()
    numbers = {k: x.item() if isinstance(x, Tensor) else x for k, x in settings.items()}
    optimizer = kind([parameter])
    # The constructor would refuse some settings that a schedule may reach.
    optimizer.param_groups[0].update(
        numbers, lr=use.lr.item(), weight_decay=use.weight_decay.item()
    )
    kept = {name: use.given[name].clone() for name in state if use.given[name] is not None}
    if "step" in use.given:
        kept["step"] = torch.tensor(use.step.item() - 1)
    optimizer.state[parameter] = {"sum" if k == "state_sum" else k: x for k, x in kept.items()}
    optimizer.step()
    found = {"param": parameter, "grad": grad} | optimizer.state[parameter]
    return [found.get("sum" if name == "state_sum" else name) for name in use.all_results]


def _exact(use: Use, name: str) -> float:
    """From whichever of a number and its complement has more of its digits."""
    rest = float(use.given[f"one_minus_{name}"])
    return 1 - rest if rest < 0.5 else float(use.given[name])


def adam(use: Use) -> list[Any]:
    state = [name for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq") if name in use.given]
    return _step(
        use,
        torch.optim.Adam,
        state,
        betas=(_exact(use, "beta1"), _exact(use, "beta2")),
        eps=use.eps,
        amsgrad=use.given.get("max_exp_avg_sq") is not None,
        maximize=use.given.get("maximize", False),
        decoupled_weight_decay=use.given.get("decoupled_weight_decay", True),
    )


def sgd(use: Use) -> list[Any]:
    return _step(
        use,
        torch.optim.SGD,
        [] if use.is_first_step else ["momentum_buffer"],
        momentum=0 if use.momentum_buffer is None else use.momentum,
        dampening=_exact(use, "dampening"),
        nesterov=use.nesterov,
        maximize=use.maximize,
    )


def adagrad(use: Use) -> list[Any]:
    settings = {name: use.given[name] for name in ("lr_decay", "eps", "maximize")}
    return _step(use, torch.optim.Adagrad, ["state_sum"], **settings)


def rmsprop(use: Use) -> list[Any]:
    return _step(
        use.with_given(step=torch.tensor(1.0)),
        torch.optim.RMSprop,
        ["square_avg", "grad_avg", "momentum_buffer"],
        alpha=_exact(use, "alpha"),
        eps=use.eps,
        momentum=0 if use.momentum_buffer is None else use.momentum,
        centered=use.grad_avg is not None,
        maximize=use.maximize,
    )


def adafactor(use: Use) -> list[Any]:
    settings = {name: use.given[name] for name in ("beta2_decay", "d", "maximize")}
    state = ["row_var", "col_var", "variance"]
    return _step(use, torch.optim.Adafactor, state, eps=(use.eps1, use.eps2), **settings)


def muon(use: Use) -> list[Any]:
    rows, columns = use.param.shape
    is_original = math.isclose(use.lr_scale, math.sqrt(max(1, rows / columns)))
    return _step(
        use,
        torch.optim.Muon,
        ["momentum_buffer"],
        momentum=_exact(use, "momentum"),
        adjust_lr_fn="original" if is_original else "match_rms_adamw",
        **{name: use.given[name] for name in ("nesterov", "ns_coefficients", "ns_steps", "eps")},
    )


def clip_grad_norm(use: Use) -> list[Tensor]:
    parameters = [torch.empty_like(grad) for grad in use.grads]
    for parameter, grad in zip(parameters, use.grads, strict=True):
        parameter.grad = grad.clone()
    limit = math.inf if use.max_norm is None else use.max_norm.item()
    norm = torch.nn.utils.clip_grad_norm_(parameters, limit, use.norm_type)
    return [norm, *(each.grad for each in parameters if each.grad is not None)]


def amp_unscale(use: Use) -> list[Tensor]:
    grad, found = use.grad.clone(), use.found_inf.clone()
    torch._amp_foreach_non_finite_check_and_unscale_([grad], found, use.inv_scale)
    return [grad, found]


def amp_update_scale(use: Use) -> list[Tensor]:
    scale, tracker = use.scale.clone(), use.growth_tracker.clone()
    factors = use.growth_factor, use.backoff_factor, use.growth_interval
    torch._amp_update_scale_(scale, tracker, use.found_inf, *factors)
    return [scale, tracker]
