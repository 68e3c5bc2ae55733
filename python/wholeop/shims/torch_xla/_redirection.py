"""Makes "xla" a name of the wholeop device, wherever PyTorch takes a device or its type."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from wholeop._frames import untraced
from wholeop._patches import replace

from . import _marks, _modes

_DEVICE = torch.device("wholeop")
_FIRST = torch.device("wholeop", 0)
# All others take a device only by keyword.
_TO, _PARSE_TO, _MAKE_DEVICE = torch.Tensor.to, torch._C._nn._parse_to, torch.device
_MARK = _marks.MARK


def device_at(index: int) -> torch.device:
    if index != 0:
        raise IndexError(f'there is no device xla:{index}. wholeop has one device: use "xla".')
    return _FIRST


def translated(value: Any) -> Any:
    """Anything but a name of the xla device comes back as it is."""
    if isinstance(value, str):
        if value == "xla":
            return _DEVICE
        if value.startswith("xla:") and value[4:].isdecimal():
            return device_at(int(value[4:]))
    elif isinstance(value, torch.device) and value.type == "xla":
        return _DEVICE if value.index is None else device_at(value.index)
    return value


def require_device(device: object) -> torch.device:
    """For torch_xla's calls that take a device, or None for the current one."""
    found = _FIRST if device is None else torch.device(translated(device))
    if found.type != "wholeop":
        raise ValueError(f"expected an xla device, such as torch_xla.device(), not {device!r}")
    return device_at(found.index or 0)


def _device_type(name: Any) -> Any:
    return "wholeop" if isinstance(name, str) and translated(name) is not name else name


def _run_mark(*arguments: Any, **keywords: Any) -> Any:
    if torch.compiler.is_compiling():
        return _MARK(*arguments, **keywords)
    # It imports Dynamo, which is slow.
    from .experimental import mark_pattern_utils

    return mark_pattern_utils._replay(*arguments, **keywords)


class _Redirection(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Every call into torch comes through here, even the reading of a shape.
        # Dynamo traces this, and cannot hash every function, so these are not a set.
        if func is _TO or func is _PARSE_TO:
            args = tuple([translated(each) for each in args])
        elif func is _MAKE_DEVICE:
            return translated(func(*args, **(kwargs or {})))
        elif func is _MARK:
            return _run_mark(*args, **(kwargs or {}))
        if not kwargs:
            return func(*args)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": translated(kwargs["device"])}
        return func(*args, **kwargs)


_MODE = _Redirection()


def install() -> None:
    _redirect_calls()
    _redirect_autocast()
    replace("torch:Generator")(_taking_xla)
    torch.serialization.register_package(19, lambda storage: None, _restore)


def _redirect_calls() -> None:
    # Dynamo may inline the mode, but must not compile it as a function that it meets by itself.
    untraced._hide_code(_Redirection.__torch_function__.__code__)
    _modes.add(_MODE)
    # A new thread has no modes, and a mode is off during the calls that it handles, as backward is.
    replace("threading:Thread._bootstrap_inner", "torch.autograd:_engine_run_backward")(_with_mode)


def _with_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def redirected(*arguments: Any, **keywords: Any) -> Any:
        _modes.add(_MODE)
        try:
            return function(*arguments, **keywords)
        finally:
            _modes.remove(_MODE)

    return redirected


def _redirect_autocast() -> None:
    # custom_fwd calls _cast.
    by_type = replace("torch:autocast.__init__", "torch.amp.autocast_mode:_cast")
    by_type(functools.partial(_taking_type, key="device_type"))
    replace("torch.amp:GradScaler.__init__")(functools.partial(_taking_type, key="device"))
    replace("torch:autocast.__enter__", "torch:autocast.__exit__")(_mirrored)


def _taking_type(function: Callable[..., Any], key: str) -> Callable[..., Any]:
    """For a function whose second parameter, ``key``, is a device type."""

    @functools.wraps(function)
    def redirected(first: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if arguments:
            arguments = (_device_type(arguments[0]), *arguments[1:])
        elif key in keywords:
            keywords[key] = _device_type(keywords[key])
        return function(first, *arguments, **keywords)

    return redirected


def _mirrored(method: Callable[..., Any]) -> Callable[..., Any]:
    """So that ``torch.is_autocast_enabled("xla")`` and ``get_autocast_dtype`` answer for us."""

    @functools.wraps(method)
    def mirrored(region: torch.autocast, *arguments: Any) -> Any:
        result = method(region, *arguments)
        if region.device == "wholeop":
            torch.set_autocast_enabled("xla", torch.is_autocast_enabled("wholeop"))
            torch.set_autocast_dtype("xla", torch.get_autocast_dtype("wholeop"))
        return result

    return mirrored


def _taking_xla(real: Any) -> type:
    """The constructor ignores modes and cannot be changed, so another class takes its name."""

    class LikeTheReal(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(real if cls is Generator else cls, instance)

    class Generator(real, metaclass=LikeTheReal):  # type: ignore[misc]
        def __new__(cls, device: Any = "cpu") -> Any:
            return real.__new__(real if cls is Generator else cls, translated(device))

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"  # For pickle.
    return Generator


def _restore(storage: Any, location: str) -> torch.UntypedStorage | None:
    """For ``torch.load(map_location="xla")``."""
    if translated(location) is location:
        return None
    restored: torch.UntypedStorage = torch.serialization.default_restore_location(
        storage, str(_FIRST)
    )
    return restored
