"""Refuses a jax that the engine does not know, before importing it can fail in some other way."""

import contextlib
import functools
import importlib.metadata

from wholeop import _build_info, _versions


@functools.cache
def check() -> None:
    for package in ("jaxlib", "jax"):
        # If it is missing, its import says so.
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            version = importlib.metadata.version(package)
            if problem := _versions.jax_problem(package, version, _build_info.JAXLIB_VERSION):
                raise ImportError(problem)
