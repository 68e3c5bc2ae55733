"""XLA, through jaxlib. No other package of ours uses jax, and this one imports it on first use."""

import contextlib
import ctypes
import importlib.metadata
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from wholeop import _environment
from wholeop.engine import cache, releases, shutdown, targets

observers: list[Callable[[str], None]] = []
"""Each is called with the text of every new program, as emitted."""

MOST_HOST_DEVICES = 64
"""XLA gives each a thread."""


def from_environment() -> Callable[[], object]:
    """Reads our own settings now, and returns what starts the engine."""
    cache.load_environment()
    own_choice = _environment.text("WHOLEOP_PLATFORM")
    keep_freed_memory = _environment.flag("WHOLEOP_KEEP_FREED_MEMORY", True)
    huge_pages = _environment.flag("WHOLEOP_HUGE_PAGES", True)
    host_devices = _environment.count("WHOLEOP_HOST_DEVICES", MOST_HOST_DEVICES)

    def start() -> object:
        shutdown.note_thread()
        with _importing_jax():
            from wholeop.engine import xla
            from wholeop.engine.targets import choice, generic

        # Scripts for torch_xla set this themselves, and `wholeop run` imports us before that.
        variable = "WHOLEOP_PLATFORM" if own_choice else "PJRT_DEVICE"
        asked = own_choice or _environment.text(variable)
        devices = host_devices or torch_xla_devices()
        settings = generic.Settings(devices, keep_freed_memory, huge_pages)
        target = choice.start(variable, asked, settings) if asked else choice.default(settings)
        return xla.Engine(target, observers)

    return start


def torch_xla_devices() -> int:
    return _environment.count("CPU_NUM_DEVICES", MOST_HOST_DEVICES) or 1


def register_handler(target: str, handler: object, platform: str) -> str:
    """Makes an XLA FFI handler, a ctypes function or a capsule, known as ``target``."""
    is_function = isinstance(handler, ctypes._CFuncPtr)  # type: ignore[attr-defined]
    if not is_function and type(handler).__name__ != "PyCapsule":
        raise TypeError(
            "a kernel's target must be the name of a custom-call target, a ctypes function or a "
            f"capsule, not {handler!r:.80}. For a Python function, use @wholeop.kernel."
        )
    name = targets.name_for_handlers(platform)
    with _importing_jax():
        import jax.ffi

    capsule = jax.ffi.pycapsule(handler) if is_function else handler
    jax.ffi.register_ffi_target(target, capsule, platform=name)
    return target


def mlir_tools() -> Any:
    """The module ``wholeop.engine.mlir``, which imports jax."""
    with _importing_jax():
        return importlib.import_module("wholeop.engine.mlir")


def bare_platform(name: str) -> Any:
    """A ``wholeop.engine.bare.Platform``, which is apart from the device."""
    with _importing_jax():
        return importlib.import_module("wholeop.engine.bare").Platform(name)


def include_dir() -> str:
    """The folder of XLA's FFI headers, for building a kernel that this installation can call."""
    return str(importlib.metadata.distribution("jaxlib").locate_file("jaxlib/include"))


@contextlib.contextmanager
def _importing_jax() -> Iterator[None]:
    """Puts off Ctrl-C, since an import of jax that was cut short cannot be tried again."""
    releases.check()
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed: list[object] = []
    signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
