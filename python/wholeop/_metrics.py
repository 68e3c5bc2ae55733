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
    """Times that a kernel ran in place of one of those, or of ``mm``."""
    declined: dict[str, str]
    """Why a composite was last left to its decomposition."""
    fallbacks: Counter[str]
    """Times that an ATen op ran on the CPU."""
    sync_points: Counter[str] = field(default_factory=Counter)
    """Times that an op read the device because the shape of its result depends on the data."""
    execution_seconds: float = 0.0
    """Time spent running programs, without compiling them."""
    kernel_seconds: dict[str, float] = field(default_factory=dict)
    """Of that, the time in each kernel. Kernels that run side by side each count in full."""


def metrics() -> Metrics:
    """Returns the counts since the last ``reset_metrics()``. Pending work is not in them."""
    fields = _native.metrics()
    for name in ("composites", "kernels", "fallbacks", "sync_points"):
        fields[name] = Counter(fields[name])
    return Metrics(**fields)


def reset_metrics() -> None:
    """Sets all counts to zero. Compiled programs stay cached."""
    _native.reset_metrics()
