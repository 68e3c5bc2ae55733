"""Ends a program at the end of each optimizer step."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from wholeop import _native, _untraced


def install() -> None:
    register_optimizer_step_pre_hook(_begin_step)
    register_optimizer_step_post_hook(_end_step)
    add_hooks = Optimizer.profile_hook_step

    def add_hooks_and_clean_up(step: Callable[..., Any]) -> Callable[..., Any]:
        """No hook runs if the step raises."""
        hooked = add_hooks(step)

        @_untraced.hidden  # Traced by torch.compile, it would not be one composite.
        def step_on_device(*arguments: Any, **keywords: Any) -> Any:
            try:
                return hooked(*arguments, **keywords)
            except BaseException:
                _native.set_optimizer(None)
                raise

        @functools.wraps(hooked)
        def cleaned_up(*arguments: Any, **keywords: Any) -> Any:
            if _is_on_device(arguments[0]):
                return step_on_device(*arguments, **keywords)
            return hooked(*arguments, **keywords)

        return cleaned_up

    Optimizer.profile_hook_step = staticmethod(add_hooks_and_clean_up)  # type: ignore[method-assign, assignment]


def _is_on_device(optimizer: Optimizer) -> bool:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return any(parameter.device.type == "wholeop" for parameter in parameters)


def _name_of(optimizer: Optimizer) -> str:
    # AdamW is a subclass of Adam.
    names = {AdamW: "adamw", Adam: "adam", SGD: "sgd"}
    return next((name for kind, name in names.items() if isinstance(optimizer, kind)), "other")


def _begin_step(optimizer: Optimizer, *_: object) -> None:
    if _is_on_device(optimizer):
        _native.set_optimizer(_name_of(optimizer))


def _end_step(optimizer: Optimizer, *_: object) -> None:
    if _is_on_device(optimizer):
        _native.set_optimizer(None)
        _native.sync(False)
