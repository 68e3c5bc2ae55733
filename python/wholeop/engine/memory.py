"""The memory of the first device, and the run that may still be using it."""

import weakref
from collections.abc import Callable
from typing import Any

from wholeop import _native

# Blocks and changes of use below this size are not worth a trial, which waits for the device.
_SLIGHT = 2**26


class Memory:
    def __init__(
        self, stats: Callable[[], dict[str, int]], allocates: Callable[[int], bool]
    ) -> None:
        """``allocates`` tries whether the device can give one block of a size."""
        self._stats, self._allocates = stats, allocates
        # For each need that a trial has met, the bytes that were in use then.
        self._met: dict[int, int] = {}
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
        if not self._takes(sum(blocks)):
            self.wait()  # What is running may free some.
            if not self._takes(sum(blocks)):
                return False
        return self._is_in_one_piece(blocks)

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

    def _is_in_one_piece(self, blocks: list[int]) -> bool:
        """A pool never gives back what it has taken. Once it cannot grow, its free bytes may lie in
        pieces that are all too small for the first block.
        """
        stats, need = self._stats(), sum(blocks)
        if need <= max(_SLIGHT, stats["bytes_limit"] - stats.get("pool_bytes", 0)):
            return True
        in_use = stats["bytes_in_use"]
        if any(need <= size and in_use <= use + _SLIGHT for size, use in self._met.items()):
            return True
        # The results are many small blocks, so they may fit where their sum does not.
        if not (self._allocates(need) or self._allocates(blocks[0])):
            return False
        self._met[need] = in_use
        return True

    def _takes(self, size: int) -> bool:
        stats = self._stats()
        needed = stats["bytes_in_use"] + size
        if needed <= stats["bytes_limit"]:
            self._peak = max(self._peak, needed)
        return needed <= stats["bytes_limit"]
