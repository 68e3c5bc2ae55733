"""The releases of torch and jax that wholeop works with, and the refusal of all others.

The build runs this file too, so it uses only the standard library.
"""

import re

# The extension uses PyTorch's C++ interface, which holds only within a minor release.
OLDEST_TORCH, NEWEST_TORCH = "2.11", "2.16"
# The engine uses private parts of jaxlib, which can change in any release.
OLDEST_JAX, NEWEST_JAX = "0.10.2", "0.12.2"


def public(version: str) -> str:
    """Drops a local tag such as ``+cpu``. Those builds of one release share their interface."""
    return version.partition("+")[0]


def release(version: str) -> tuple[int, ...]:
    """The first three numbers."""
    return tuple(int(number) for number in re.findall(r"\d+", public(version))[:3])


def torch_problem(version: str) -> str | None:
    if release(OLDEST_TORCH) <= release(version)[:2] <= release(NEWEST_TORCH):
        return None
    return (
        f"wholeop supports torch {OLDEST_TORCH} to {NEWEST_TORCH}, but torch {version} is "
        f'installed. Run: pip install "torch=={NEWEST_TORCH}.*"'
    )


def jax_range(oldest: str) -> str:
    return f">={oldest},<={NEWEST_JAX}"


def jax_problem(package: str, version: str, oldest: str = OLDEST_JAX) -> str | None:
    """``oldest`` is the build's: jaxlib refuses kernels that were built with later headers."""
    if release(oldest) <= release(version) <= release(NEWEST_JAX):
        return None
    wanted = jax_range(oldest)
    return (
        f"this build of wholeop needs {package}{wanted}, but {package} {version} is installed. "
        f'Run: pip install "jax{wanted}" "jaxlib{wanted}"'
    )
