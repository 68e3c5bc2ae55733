"""Users' own kernels: which composite each is for, and when it takes a call."""

import ctypes
import itertools
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from wholeop import _native, engine
from wholeop._catalogue import encoding, literals, naming, selecting
from wholeop._kernels import callbacks
from wholeop._kernels.callbacks import KernelError


class TensorType(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Signature:
    """One use of a composite, as a kernel's predicate sees it."""

    name: str
    version: int
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    attributes: dict[str, Any]


Accepts = Callable[[Signature], bool | str]


class Kernel:
    """A kernel that is in use until ``remove()``, or the end of a ``with`` block on it."""

    def __init__(
        self, name: str, accepts: Accepts | None, function: Callable[..., Any] | None
    ) -> None:
        self.name = name
        self._accepts = accepts
        self._function = function
        self._number = next(_numbers)

    def remove(self) -> None:
        """Gives the composite back to the kernel that had it before, or to its decomposition."""
        _native.remove_kernel(self._number)
        if registered.pop(self._number, None):
            chosen.pop(self.name, None)
        callbacks.forget(self._number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls a Python kernel's function."""
        if self._function is None:
            raise TypeError(f"the kernel for {self.name!r} is not a Python function")
        return self._function(*arguments, **keywords)

    def __enter__(self) -> "Kernel":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<wholeop kernel for {self.name!r}>"


_numbers = itertools.count()
registered: dict[int, Kernel] = {}
names: dict[int, str] = {}
"""Of all kernels so far, removed ones too."""
chosen: defaultdict[str, set[int]] = defaultdict(set)
"""For each composite, the kernels that its present programs call."""


def kernel(
    name: str, *, version: int | None = None, accepts: Accepts | None = None
) -> Callable[[Callable[..., Any]], Kernel]:
    """Makes a Python function the kernel for a composite, ahead of any earlier or built-in one.

    The function gets the operands as CPU tensors, and the attributes as keywords, and returns the
    results. It is for every version of the composite, unless ``version`` names one. ``accepts`` is
    as for ``register_kernel``.
    """
    full_name = _checked(name, version, accepts)

    def register(function: Callable[..., Any]) -> Kernel:
        if not callable(function):
            raise TypeError(f"@wholeop.kernel takes a function, not {function!r:.80}")
        target = callbacks.target()
        return _add(Kernel(full_name, accepts, function), version, "cpu", target)

    return register


def register_kernel(
    name: str,
    target: object,
    *,
    platform: str = "cpu",
    version: int | None = 1,
    accepts: Accepts | None = None,
    library: str | os.PathLike[str] | None = None,
) -> Kernel:
    """Makes an XLA FFI handler the kernel for a composite, ahead of any earlier or built-in one.

    Args:
        name: The composite's, such as ``"composite.gelu"`` or ``"acme.block"``.
        target: The handler, as a ctypes function or a capsule. Or a string: its symbol in
            ``library``, or without that, a custom-call target that XLA has already.
        platform: The one that the handler runs on.
        version: The composite's version that it computes. None stands for all.
        accepts: Takes a ``Signature`` while a program compiles. It returns True, or else False or a
            reason, which leave that call to another kernel or to the decomposition.
        library: The path of a shared library.
    """
    full_name = _checked(name, version, accepts)
    if not isinstance(platform, str) or not platform:
        raise TypeError(f"platform must be a name such as 'cpu' or 'cuda', not {platform!r:.80}")
    platform = platform.lower()
    if library is not None:
        target = _symbol(library, target)
    made = Kernel(full_name, accepts, None)
    if not isinstance(target, str):
        target = engine.register_handler(f"{full_name}#{made._number}", target, platform)
    elif not target:
        raise ValueError("register_kernel: the target's name is empty")
    return _add(made, version, platform, target)


def _checked(name: str, version: int | None, accepts: Accepts | None) -> str:
    """Gives the full name."""
    if version is not None:
        naming.check_version(version)
    if accepts is not None and not callable(accepts):
        raise TypeError(f"accepts must be a function of a Signature, not {accepts!r:.80}")
    if not isinstance(name, str):
        raise TypeError(
            f'a kernel needs the name of a composite, as in @wholeop.kernel("acme.block"), not '
            f"{name!r:.80}"
        )
    if selecting.is_users(name):
        return naming.check_name(name)
    bare = name.removeprefix("composite.")
    if bare not in selecting.COMPOSITES:
        selecting.require_known(selecting.parse([name], "kernel"), selecting.COMPOSITES, "kernel")
        raise ValueError(f"kernel: {name!r} is not the name of one composite")
    return f"composite.{bare}"


def _symbol(library: str | os.PathLike[str], name: object) -> object:
    if not isinstance(name, str):
        raise TypeError("register_kernel: with a library, the target is the name of its symbol")
    try:
        return ctypes.CDLL(os.path.abspath(library))[name]
    except OSError as error:
        raise OSError(f"register_kernel: cannot load {library}: {error}") from None
    except AttributeError:
        raise ValueError(
            f"register_kernel: {library} exports no symbol {name!r}. Define the handler with "
            "XLA_FFI_DEFINE_HANDLER_SYMBOL, and keep it visible."
        ) from None


def _add(made: Kernel, version: int | None, platform: str, target: str) -> Kernel:
    # `mm` is no composite, and so has no version.
    version = None if made.name == "composite.mm" else version
    registered[made._number], names[made._number] = made, made.name
    chosen.pop(made.name, None)
    _native.add_kernel(made._number, made.name, version, platform, target)
    return made


def _plan(
    number: int,
    version: int,
    operands: list[tuple[list[int], bytes]],
    results: list[tuple[list[int], bytes]],
    places: list[int],
    attributes: dict[str, Any],
) -> str | dict[str, Any]:
    """Gives the handler's attributes, or the reason why the kernel declines."""
    found = registered.get(number)
    if found is None:
        return "the kernel was removed"
    types = [
        tuple(TensorType(torch.Size(shape), encoding.decode(dtype)) for shape, dtype in side)
        for side in (operands, results)
    ]
    signature = Signature(found.name, version, types[0], types[1], encoding.decode(attributes))
    try:
        answer = found._accepts(signature) if found._accepts else True
    except Exception as error:
        raise KernelError(
            f"the predicate of the kernel for {found.name!r} raised {type(error).__name__}: {error}"
        ) from error
    if isinstance(answer, str) or not answer:
        reason = answer or "the kernel's predicate declined it"
        return reason.encode(errors="backslashreplace").decode()
    chosen[found.name].add(number)
    if found._function is None:
        bound = literals.plain(attributes)
        return {k: v for k, v in bound.items() if k not in callbacks.OPTIONAL_KEYWORDS}
    call = callbacks.Call(found.name, found._function, types[0], types[1], places, attributes)
    return {
        "call": callbacks.number_of(number, call),
        "name": found.name.removeprefix("composite."),
    }


_native.set_kernel_callbacks(_plan, callbacks.run)
