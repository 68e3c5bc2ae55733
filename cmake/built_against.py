"""Gives scikit-build-core the wheel's requirements, from the torch and jaxlib of the build."""

import importlib.metadata
import runpy
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Importing the package would load the extension, which is not built yet.
_versions = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parent.parent / "python/wholeop/_versions.py"))
)


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    torch, jaxlib = _installed("torch"), _installed("jaxlib")
    if problem := _versions.torch_problem(torch) or _versions.jax_problem("jaxlib", jaxlib):
        raise SystemExit(f"error: {problem}")
    jax = _versions.jax_range(_versions.public(jaxlib))
    own = [f"torch=={_versions.public(torch)}", f"jax{jax}", f"jaxlib{jax}"]
    return {"dependencies": [*own, *settings["others"]]}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel that is built from an sdist need not have the sdist's requirements."""
    return {"dependencies": True}


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            f"error: wholeop builds against {package}, which is not installed. Install torch and "
            "jax first, or leave out --no-build-isolation."
        ) from None
