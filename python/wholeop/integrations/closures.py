"""Records the closure of ``optimizer.step(closure)`` as any other forward and backward pass.

Lightning runs every batch that way. As part of the optimizer's step, its idioms would not be raised
and none of its scalars would be constants.
"""

from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from wholeop import _native, _steps

_Call = tuple[tuple[Any, ...], dict[str, Any]]


def install() -> None:
    register_optimizer_step_pre_hook(_set_closure_apart)


def _set_closure_apart(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Call | None:
    # The first argument is the optimizer.
    is_positional = len(arguments) == 2 and "closure" not in keywords
    closure = arguments[1] if is_positional else keywords.get("closure")
    if not callable(closure) or not _steps._is_on_device(optimizer):
        return None
    apart = _outside_step(closure, optimizer)
    if is_positional:
        return (arguments[0], apart), keywords
    return arguments, keywords | {"closure": apart}


def _outside_step(closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    def apart(*arguments: Any, **keywords: Any) -> Any:
        _native.set_optimizer(None)
        try:
            return closure(*arguments, **keywords)
        finally:
            _steps._begin_step(optimizer)

    return apart
