"""Runs a script, and compares each kernel with its decomposition."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path

from wholeop import _kernels, _native, metrics
from wholeop._bringup import tolerances
from wholeop._catalogue import encoding
from wholeop.commands import scripts


def perform(script: Path, arguments: list[str], rtol: float | None) -> None:
    check = _Check(rtol)
    try:
        scripts.run_to_the_end(script, arguments)
    finally:
        print(check.table(), flush=True)
    if failures := check.failures():
        sys.exit("\n".join(failures))


@dataclass
class _Row:
    calls: int = 0
    largest: float = 0
    # Of the result that came closest to its bound, or went furthest past it.
    error: float = 0
    allowed: float = 0
    share: float = -1
    place: str = ""


class _Check:
    """From now on, every kernel also runs beside its decomposition."""

    def __init__(self, rtol: float | None) -> None:
        self._rtol = rtol
        self._rows: dict[tuple[str, bool], _Row] = {}
        self._compared: set[int] = set()
        _native.compare_kernels(self._add)

    def failures(self) -> list[str]:
        found = []
        if idle := self._idle():
            found.append(f"These kernels never ran, so they were not checked: {', '.join(idle)}")
        elif not self._rows:
            found.append(
                "No kernel ran in this process. The script must use the wholeop device, with "
                "kernels on."
            )
        if wrong := sorted({_full(name) for (name, _), row in self._rows.items() if row.share > 1}):
            found.append(f"These kernels disagree with their decompositions: {', '.join(wrong)}")
        return found

    def table(self) -> str:
        lines = [f"{'Kernel':<58}{'Results':>8}{'Largest error':>15}{'Of its bound':>14}"]
        for (name, is_users), row in sorted(self._rows.items()):
            label = _full(name) + (" (yours)" if is_users else "")
            verdict = "  DISAGREES" if row.share > 1 else ""
            lines.append(
                f"{label:<58}{row.calls:>8}{row.largest:>15.2e}{row.share:>14.2g}{verdict}"
            )
            if verdict:
                lines.append(
                    f"  {row.place} is off by {row.error:.2e}; {row.allowed:.2e} is allowed"
                )
        if not self._rows:
            lines = ["No kernel ran, so nothing was checked."]
        declined = metrics().declined
        for name in self._idle():
            reason = declined.get(name.removeprefix("composite."))
            lines.append(f"Your kernel for {name} never ran" + (f": {reason}." if reason else "."))
        return "\n".join(lines)

    def _idle(self) -> list[str]:
        """Each kernel counts by itself: one may have been removed, or hidden by a later one."""
        numbers = _kernels.names.keys() - self._compared
        return sorted({_kernels.names[number] for number in numbers})

    def _add(
        self,
        name: str,
        is_users: bool,
        result: int,
        kind: tuple[list[int], bytes],
        error: float,
        scale: float,
        noise: float,
        reach: float,
    ) -> None:
        if is_users:
            self._compared |= _kernels.chosen[_full(name)]
        dtype = encoding.decode(kind[1])
        allowed = tolerances.allowed(dtype, self._rtol, scale, noise, reach)
        share = error / allowed if allowed else (math.inf if error else 0)
        row = self._rows.setdefault((name, is_users), _Row())
        row.calls += 1
        row.largest = max(row.largest, error)
        if share > row.share:
            row.error, row.allowed, row.share = error, allowed, share
            row.place = f"result {result}, of {str(dtype).removeprefix('torch.')}{kind[0]},"


def _full(name: str) -> str:
    return name if "." in name else f"composite.{name}"
