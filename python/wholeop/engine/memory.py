"""The memory of the first device, and the run that may still be using it."""

import weakref
from collections.abc import Callable
from typing import Any

from wholeop import _native


class Memory:
    def __init__(self, stats: Callable[[], dict[str, int]]) -> None:
        self._stats = stats
        self.is_hosts = not stats()
        """If so, each run is waited for."""
        self._running: list[weakref.ref[Any]] = []
        # The plugin cannot reset its peak. Below that, each run's needs stand for it.
        self._old_peak = 0
        self._peak = 0

    def note_run(self, results: list[Any]) -> None:
        """They are freed as soon as their tensors are."""
        self._running = list(map(weakref.ref, results))

    def wait(self) -> None:
        running, self._running = self._running, []
        for weak in running:
            if (buffer := weak()) is not None and not buffer.is_deleted():
                buffer.block_until_ready()

    def has_room(self, blocks: list[int]) -> bool:
        """XLA gives up a program's donated buffers even if it then fails to allocate the rest."""
        if self.is_hosts:
            return _native.can_allocate(blocks)
        if self._takes(sum(blocks)):
            return True
        self.wait()  # What is running may free some.
        return self._takes(sum(blocks))

    def in_use(self) -> tuple[int, int, int] | None:
        """The bytes now, at their peak, and reserved."""
        if self.is_hosts:
            return None
        stats = self._stats()
        now, highest = stats["bytes_in_use"], stats.get("peak_bytes_in_use", 0)
        self._peak = max(self._peak, now, highest if highest > self._old_peak else 0)
        return now, self._peak, stats.get("pool_bytes") or self._peak

    def reset_peak(self) -> None:
        self._old_peak, self._peak = self._stats().get("peak_bytes_in_use", 0), 0

    def _takes(self, size: int) -> bool:
        stats = self._stats()
        needed = stats["bytes_in_use"] + size
        if needed <= stats["bytes_limit"]:
            self._peak = max(self._peak, needed)
        return needed <= stats["bytes_limit"]
