"""Stands for ``torch_xla.debug.metrics``: ``wholeop.metrics()`` under torch_xla's names."""

from collections import Counter
from collections.abc import Callable, Sequence

import wholeop

from .. import _missing, _steps


class _SinceCleared:
    """Clearing these leaves wholeop's own figures, which ``--profile`` prints, as they are."""

    def __init__(self, totals: Callable[[], Counter[str]]) -> None:
        self._totals = totals
        self._cleared: Counter[str] = Counter()

    def clear(self) -> None:
        self._cleared = self._totals()

    def read(self) -> Counter[str]:
        totals = self._totals()
        # After wholeop.reset_metrics(), a total starts from zero again.
        self._cleared = Counter({k: n for k, n in self._cleared.items() if n <= totals[k]})
        return totals - self._cleared


def _counter_totals() -> Counter[str]:
    now = wholeop.metrics()
    return Counter(
        {
            "CachedCompile": max(
                now.executions - now.interpreted - now.compiles - now.cache_hits, 0
            ),
            "MarkStep": _steps.count,
            "PersistentCacheHit": now.cache_hits,
            "UncachedCompile": now.compiles,
            **{f"aten::{name}": count for name, count in sorted(now.fallbacks.items())},
            **{f"composite::{name}": count for name, count in sorted(now.composites.items())},
        }
    )


def _metric_totals() -> Counter[str]:
    now = wholeop.metrics()
    return Counter(
        {
            "CompileTime": now.compiles,
            "CompileTime ns": round(now.compile_seconds * 1e9),
            "ExecuteTime": now.executions,
            "ExecuteTime ns": round(now.execution_seconds * 1e9),
        }
    )


_counters = _SinceCleared(_counter_totals)
_metrics = _SinceCleared(_metric_totals)
clear_counters = _counters.clear
clear_metrics = _metrics.clear


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def counter_names() -> list[str]:
    return list(_counters.read())


def counter_value(name: str) -> int | None:
    return _counters.read().get(name)


def executed_fallback_ops() -> list[str]:
    return [name for name in counter_names() if name.startswith("aten::")]


def metric_names() -> list[str]:
    return [name for name in _metrics.read() if not name.endswith(" ns")]


def metric_data(name: str) -> tuple[int, float, tuple[()]] | None:
    """The number of samples, and their sum in nanoseconds. Single samples are not kept."""
    now = _metrics.read()
    return (now[name], float(now[f"{name} ns"]), ()) if name in now else None


def metrics_report() -> str:
    return _report(counter_names(), metric_names())


def short_metrics_report(
    counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None
) -> str:
    counters = [*(counter_names or ("CachedCompile", "MarkStep")), *executed_fallback_ops()]
    return _report(list(dict.fromkeys(counters)), metric_names or ("CompileTime", "ExecuteTime"))


def _report(counters: Sequence[str], metrics: Sequence[str]) -> str:
    lines = []
    for name in metrics:
        if data := metric_data(name):
            lines += [f"Metric: {name}", f"  TotalSamples: {data[0]}"]
            lines += [f"  Accumulator: {_duration(data[1])}"]
    for name in counters:
        if value := counter_value(name):
            lines += [f"Counter: {name}", f"  Value: {value}"]
    return "".join(f"{line}\n" for line in lines)


def _duration(nanoseconds: float) -> str:
    """In torch_xla's form, as 01s234ms567.890us."""
    milliseconds, microseconds = divmod(nanoseconds / 1e3, 1000)
    seconds, milliseconds = divmod(int(milliseconds), 1000)
    return f"{seconds:02}s" * (seconds > 0) + f"{milliseconds:03}ms{microseconds:07.3f}us"


_missing.explain(__name__)
