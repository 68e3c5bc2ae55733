"""Counts of what has been compiled and run."""

from collections import Counter
from dataclasses import dataclass, field

from wholeop import _native
from wholeop._kernels import callbacks

_earlier_fallbacks: Counter[str] = Counter()
_earlier_sync_points: Counter[str] = Counter()
_earlier_executions = 0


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
    """Why a composite was last left to its decomposition, or a user's kernel was passed over."""
    fallbacks: Counter[str]
    """Times that an ATen op ran on the CPU."""
    sync_points: Counter[str] = field(default_factory=Counter)
    """Times that an op read the device because the shape of its result depends on the data."""
    execution_seconds: float = 0.0
    """Time spent running programs, without compiling them."""
    kernel_seconds: dict[str, float] = field(default_factory=dict)
    """Of that, the time in each kernel. Kernels that run side by side each count in full."""
    cache_hits: int = 0
    """Programs that were read from the cache on disk. They are not in ``compiles``."""
    interpreted: int = 0
    """Of the executions, those that ran with no compile."""
    compile_seconds: float = 0.0
    """Time spent preparing programs for the interpreter, or lowering and compiling them."""

    def profile(self) -> str:
        """A table of the kernels, from the one that took longest."""
        total = self.execution_seconds
        rows = [f"{'Kernel':<40}{'Calls':>8}{'ms':>12}{'Share':>8}"]
        for name, seconds in sorted(self.kernel_seconds.items(), key=lambda item: -item[1]):
            share = f"{seconds / total:.1%}" if total else ""
            rows.append(f"{name:<40}{self.kernels[name]:>8}{1e3 * seconds:>12.2f}{share:>8}")
        rows.append(f"{'Whole programs':<40}{self.executions:>8}{1e3 * total:>12.2f}")
        return "\n".join(rows)


def metrics() -> Metrics:
    """Returns the counts since the last ``reset_metrics()``. Pending work is not in them."""
    fields = _native.metrics()
    for name in ("composites", "kernels", "fallbacks", "sync_points"):
        fields[name] = Counter(fields[name])
    for name, seconds in callbacks.seconds.items():
        fields["kernel_seconds"][name] = fields["kernel_seconds"].get(name, 0) + seconds
    return Metrics(**fields)


def host_work() -> tuple[Counter[str], Counter[str]]:
    """The fallbacks and the sync points since the process began."""
    now = metrics()
    return _earlier_fallbacks + now.fallbacks, _earlier_sync_points + now.sync_points


def programs_run() -> int:
    """Since the process began."""
    return _earlier_executions + metrics().executions


def reset_metrics() -> None:
    """Sets all counts to zero. Compiled programs stay cached."""
    global _earlier_executions
    now = metrics()
    _earlier_executions += now.executions
    _earlier_fallbacks.update(now.fallbacks)
    _earlier_sync_points.update(now.sync_points)
    _native.reset_metrics()
    callbacks.seconds.clear()
