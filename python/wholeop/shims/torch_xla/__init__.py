"""Stands for torch_xla under ``wholeop run``. It is not importable otherwise.

Importing it makes "xla" a name of the wholeop device, for the rest of the process.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from . import _missing, _openxla, _process_group, _redirection
from ._steps import sync as sync
from .core import xla_model
from .distributed import xla_multiprocessing
from .stablehlo import save_as_stablehlo as save_as_stablehlo
from .stablehlo import save_torch_model_as_stablehlo as save_torch_model_as_stablehlo

# Scripts compare this to choose between the calls of old releases and new ones.
__version__ = "2.9.0+wholeop"


def device(index: int | None = None) -> torch.device:
    return _redirection.device_at(index or 0)


def devices() -> list[torch.device]:
    return [device()]


def real_devices() -> list[str]:
    return xla_model.xla_real_devices()


def device_count() -> int:
    return 1


def manual_seed(seed: int, device: torch.device | str | None = None) -> None:
    xla_model.set_rng_state(seed % 2**64, device)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
    custom_compile_options: dict[str, Any] | None = None,
) -> Any:
    """Syncs before and after each call of ``f``, or without one, around a ``with`` block."""
    if full_graph:
        warnings.warn(
            "full_graph is not enforced. `wholeop report` lists what ends each program.",
            stacklevel=2,
        )
    if max_different_graphs is not None:
        warnings.warn(
            "max_different_graphs is not enforced. wholeop warns of repeated compiles, and "
            "wholeop.metrics().compiles counts them.",
            stacklevel=2,
        )
    if custom_compile_options:
        warnings.warn("custom_compile_options are ignored: wholeop sets XLA's.", stacklevel=2)
    return step() if f is None else step()(f)


@contextlib.contextmanager
def step() -> Iterator[None]:
    sync()
    yield
    sync()


def launch(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    xla_multiprocessing.spawn(fn, args, 1 if debug_single_process else None)


torch._register_device_module("xla", sys.modules[__name__])
_missing.explain(__name__)
_missing.install()
_redirection.install()
_process_group.install()
_openxla.install()
