"""Stands for ``torch_xla.debug.profiler``, by ``torch.profiler``. There is no server."""

import functools
import os
from typing import Any

import torch

from .. import _missing, _steps

_running: list[torch.profiler.profile] = []


class Trace(torch.profiler.record_function):
    def __init__(self, name: str, **kwargs: object) -> None:
        super().__init__(name)


class StepTrace(Trace):
    """Also ends the step."""

    def __exit__(self, *failure: Any) -> None:
        try:
            _steps.sync()
        finally:
            super().__exit__(*failure)


def trace_me(scope: str) -> Any:
    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def traced(*arguments: Any, **keywords: Any) -> Any:
            with Trace(scope):
                return function(*arguments, **keywords)

        return traced

    return decorate


def start_trace(log_dir: str | os.PathLike[str]) -> None:
    """``stop_trace`` writes a Chrome trace into that folder."""
    if _running:
        raise RuntimeError("a trace is running already. Call stop_trace first.")
    profile = torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU],
        on_trace_ready=torch.profiler.tensorboard_trace_handler(os.fspath(log_dir)),
    )
    profile.start()
    _running.append(profile)


def stop_trace() -> None:
    if not _running:
        raise RuntimeError("no trace is running. Call start_trace first.")
    _running.pop().stop()


_missing.explain(__name__)
