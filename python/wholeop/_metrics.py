"""Counts of what has been compiled and run."""

from collections import Counter
from dataclasses import dataclass, field

from wholeop import _native


@dataclass(frozen=True)
class Metrics:
    """A snapshot of the counts since the last reset. Ops go by bare name, as ``gelu_backward``."""

    compiles: int
    executions: int
    composites: Counter[str]
    """Times run, for each composite that survived the decompose pass."""
    kernels: Counter[str]
    """Of those, the times that a kernel ran in its place."""
    declined: dict[str, str]
    """Why a composite was last left to its decomposition."""
    fallbacks: Counter[str]
    """Times that an ATen op ran on the CPU."""
    sync_points: Counter[str] = field(default_factory=Counter)
    """Times that an op read the device because the shape of its result depends on the data."""


def metrics() -> Metrics:
    """Returns the counts since the last ``reset_metrics()``. Pending work is not in them."""
    fields = _native.metrics()
    for name in ("composites", "kernels", "fallbacks", "sync_points"):
        fields[name] = Counter(fields[name])
    return Metrics(**fields)


def reset_metrics() -> None:
    """Sets all counts to zero. Compiled programs stay cached."""
    _native.reset_metrics()
