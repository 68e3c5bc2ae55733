"""Makes each optimizer step one program, which is applied whole or not at all."""

import atexit
import functools
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim import SGD, Adam, AdamW
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from wholeop import _native, _patches
from wholeop._device import snapshots, updates
from wholeop._frames import untraced

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    register_module_buffer_registration_hook(_note_new_buffer)
    # What eager would have raised is not lost if the script ends before any read.
    atexit.register(_native.run_checks)


def _add_hooks_and_clean_up(
    add_hooks: _patches.Original, step: Callable[..., Any]
) -> Callable[..., Any]:
    shortcut = updates.shortcut_for(step)

    def update(*arguments: Any, **keywords: Any) -> Any:
        result = step(*arguments, **keywords)
        _describe_adam(arguments[0])
        return result

    def update_quickly(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if shortcut is None or not shortcut(optimizer):
            update(optimizer)
        return loss

    described = functools.wraps(step)(update if shortcut is None else update_quickly)
    plain, hooked = add_hooks(step), add_hooks(described)

    @untraced.hidden  # Traced by torch.compile, it would not be one composite.
    def step_on_device(*arguments: Any, **keywords: Any) -> Any:
        outer_steps = _native.open_steps()
        try:
            if len(arguments) > 1 or keywords or _is_observed(arguments[0]):
                return hooked(*arguments, **keywords)
            _begin(arguments[0])
            result = described(arguments[0])
            _end()
            return result
        except BaseException:
            _native.set_optimizer(None)
            _native.abort_steps(outer_steps)
            raise

    @functools.wraps(step)
    def cleaned_up(*arguments: Any, **keywords: Any) -> Any:
        if _is_on_device(arguments[0]):
            return step_on_device(*arguments, **keywords)
        return plain(*arguments, **keywords)

    return cleaned_up


@_patches.replace("torch.optim:Optimizer.profile_hook_step")
def _cleaning_up(add_hooks: _patches.Original) -> object:
    return staticmethod(functools.partial(_add_hooks_and_clean_up, add_hooks))


@_patches.replace("torch.optim:Optimizer*.step")
def _hooked_again(step: Any) -> Any:
    """PyTorch adds the hooks to a class when it makes the first optimizer of it."""
    if getattr(step, "hooked", False):
        step = Optimizer.profile_hook_step(step.__wrapped__)
        step.hooked = True
    return step


@_patches.around("torch.amp:GradScaler._unscale_grads_")
def _unscale(
    unscale: _patches.Original, scaler: GradScaler, optimizer: Optimizer, *arguments: Any
) -> Any:
    """Otherwise a scaler would take the gradients after an undone batch for unscaled."""

    def undo() -> None:
        scaler._per_optimizer_states.pop(id(optimizer), None)
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)

    flags = unscale(scaler, optimizer, *arguments)
    for flag in filter(_is_dense_on_device, flags.values()):
        _native.note_successor(flag._cdata, undo)
    return flags


@_patches.around("torch.optim:Optimizer.zero_grad")
def _zero_grad(zero_grad: _patches.Original, self: Optimizer, set_to_none: bool = True) -> None:
    is_plain = set_to_none and not torch.compiler.is_compiling() and _is_on_device(self)
    if not is_plain or _native.is_profiled():
        zero_grad(self, set_to_none)
        return
    for group in self.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _is_observed(optimizer: Optimizer) -> bool:
    """Whether a profiler or another's hook waits in PyTorch's wrapper, which is slow to pass."""
    return bool(
        [*_global_optimizer_pre_hooks.values()] != [_before_step]
        or [*_global_optimizer_post_hooks.values()] != [_after_step]
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _native.is_profiled()
    )


# These leave no generator unfinished, since Ctrl-C is lost while Python closes one.
def _is_on_device(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.device.type == "wholeop":
                return True
    return False


def _is_partly_on_host(optimizer: Optimizer) -> bool:
    return True in [p.is_cpu for group in optimizer.param_groups for p in group["params"]]


def _name_of(optimizer: Optimizer) -> str:
    # AdamW is a subclass of Adam.
    for kind, name in ((AdamW, "adamw"), (Adam, "adam"), (SGD, "sgd")):
        if isinstance(optimizer, kind):
            return name
    return "other"


def _begin(optimizer: Optimizer) -> None:
    if _is_partly_on_host(optimizer):
        _native.sync(False)  # Nothing can undo that part, so what could fail must run first.
    _native.begin_step(snapshots.of_optimizer(optimizer))
    _native.set_optimizer(_name_of(optimizer))


def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Call | None:
    if not _is_on_device(optimizer):
        return None
    _begin(optimizer)
    # The first argument is the optimizer.
    if len(arguments) == 2 and "closure" not in keywords and callable(arguments[1]):
        return (arguments[0], _set_apart(arguments[1], optimizer)), keywords
    if callable(keywords.get("closure")):
        return arguments, keywords | {"closure": _set_apart(keywords["closure"], optimizer)}
    return None


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if _is_on_device(optimizer):
        _end()


def _end() -> None:
    _native.set_optimizer(None)
    _native.end_step()


def _set_apart(closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    """Records a closure as any other forward and backward pass.

    Lightning runs every batch that way. As part of the step, its idioms would not be raised and
    none of its scalars would be constants. Its first call comes before the update begins.
    """
    has_run = False

    def apart(*arguments: Any, **keywords: Any) -> Any:
        nonlocal has_run
        is_first, has_run = not has_run, True
        _native.set_optimizer(None)
        if is_first:
            _native.leave_step()
        result = closure(*arguments, **keywords)
        if is_first:
            _begin(optimizer)
        _native.set_optimizer(_name_of(optimizer))
        return result

    return apart


def _describe_adam(optimizer: Optimizer) -> None:
    """The ops that Adam records have only numbers that Python has derived from these."""
    whole = updates.recorded_whole
    for group in optimizer.param_groups:
        if updated := whole.intersection(map(id, group["params"])):
            whole -= updated
            continue
        betas = group.get("betas")
        # Those keep their steps on the device, and never read them.
        is_unread = any(map(group.get, ("fused", "capturable", "differentiable")))
        if not isinstance(betas, tuple | list) or len(betas) != 2 or is_unread:
            continue
        settings: list[Any] = [
            group.get("lr"),
            *betas,
            group.get("eps"),
            group.get("weight_decay", 0),
        ]
        if not all(map(_is_host_number, settings)):
            continue
        states = (optimizer.state.get(p, {}) for p in group["params"] if p.grad is not None)
        steps = [
            (state["exp_avg"]._cdata, float(state["step"]))
            for state in states
            if _is_dense_on_device(state.get("exp_avg")) and _is_number(state.get("step"))
        ]
        _native.describe_adam(steps, *map(float, settings))


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float)


def _is_host_number(value: Any) -> bool:
    return _is_number(value) and getattr(value, "is_cpu", True)


def _is_dense_on_device(value: Any) -> TypeGuard[Tensor]:
    return (
        type(value) is Tensor and value.device.type == "wholeop" and value.layout == torch.strided
    )


def _note_new_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
    """An error undoes ``self.average = new``, as it does ``self.average.copy_(new)``."""
    if torch.compiler.is_compiling() or not _is_dense_on_device(buffer):
        return
    buffers, old = module._buffers, module._buffers.get(name)
    if name in buffers and old is not buffer:
        _native.note_successor(buffer._cdata, functools.partial(buffers.__setitem__, name, old))
