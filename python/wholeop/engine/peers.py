"""Keeps the processes of a job in step, through PyTorch's store, and ends them when one fails.

A thread that waits in one of XLA's collectives cannot be interrupted. So where that would go on for
ever, the process says why and exits.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch

# Its type stubs lack much of the store.
_dist: Any = torch.distributed

_FAULT = "fault"
_LEFT = "left/any"
_ENDED = "ended"
_WATCH_SECONDS = 0.25
# Rank 0 may hold the store, which the others need until they have recorded their last collective.
_LINGER_SECONDS = 5.0
# A rank runs its pending collectives before it is this far ahead, since their chain is cut.
_REMEMBERED = 8192


class RankError(RuntimeError):
    """Another rank has failed or is missing, or the ranks do different things."""

    __module__ = "wholeop"


class AloneError(RankError):
    """The other ranks have skipped a sharded program. Its work stays pending, as it is for them."""


def private_store(store: Any, size: int) -> Any:
    """A part of ``store`` that no earlier group of the same name has written to."""
    attempt = f"wholeop/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
    generation = (store.add(f"{attempt}/joined", 1) - 1) // size
    return _dist.PrefixStore(f"{attempt}/{generation}", store)


class _Wait(NamedTuple):
    what: str
    start: float


class Peers:
    def __init__(self, store: Any, rank: int, size: int, seconds: float) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self.seconds = seconds
        self.failure: str | None = None
        self.agreements: list[Agreement] = []
        self.show_presence: Callable[[], None] | None = None
        self._waits: dict[object, _Wait] = {}
        self._left = threading.Event()
        # The store can stall too, so the clock has a thread of its own.
        self._threads = [
            threading.Thread(target=watch, name="wholeop watchdog", daemon=True)
            for watch in (self._watch_clock, self._watch_store)
        ]
        for thread in self._threads:
            thread.start()

    def meet(self, store: Any, purpose: str, ranks: Iterable[int]) -> None:
        """Returns once all of ``ranks`` have come here."""
        self.require_well()
        with self._reaching_store():
            missing = self._wait_for(store, f"met/{purpose}", ranks, self.seconds)
        if missing:
            self.fail(f"{_named(missing)} did not {purpose} within {self._limit()}")

    @contextlib.contextmanager
    def watched(self, what: str) -> Iterator[None]:
        """For a block that waits on other ranks, and cannot be interrupted."""
        self.require_well()
        key = object()
        self._waits[key] = _Wait(what, time.monotonic())
        try:
            yield
        finally:
            del self._waits[key]

    def require_well(self) -> None:
        if self.failure is not None:
            raise RankError(f"the process group has failed: {self.failure}")

    def require_no_fault(self) -> None:
        """Asks the store whether another rank has failed."""
        with self.using_store():
            if self.store.check([_FAULT]):
                self.fail("another rank has failed")

    def fail(self, cause: str) -> NoReturn:
        """Raises here, and ends the ranks that wait for this one."""
        raise RankError(self.report(cause)) from None

    def report(self, cause: str) -> str:
        """Gives the first cause that any rank has reported."""
        self.failure = f"on rank {self.rank}, {cause}"
        with contextlib.suppress(RuntimeError):
            self.failure = self.store.compare_set(_FAULT, "", self.failure).decode()
        return self.failure

    def leave(self, lingers: bool) -> None:
        self._left.set()
        with contextlib.suppress(RuntimeError):
            if self.failure is None:
                self.store.set(_LEFT, str(self.rank))
                seconds = _LINGER_SECONDS if lingers and self.rank == 0 else 0
                self._wait_for(self.store, "left", range(self.size), seconds)
        for thread in self._threads:
            thread.join(1)

    def exchange(self, store: Any, key: str, expected: str, wanted: str) -> str:
        with self.using_store():
            return str(store.compare_set(key, expected, wanted).decode())

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        with self.watched("the store"), self._reaching_store():
            yield

    def sign_of_absence(self, waited: float) -> str | None:
        """What shows that some rank will not come to where this one waits, if anything does."""
        with self.using_store():
            if self.store.check([_FAULT]):
                self.fail("another rank has failed")
            if self.store.check([_LEFT]):
                return f"rank {self.store.get(_LEFT).decode()} has ended"
            if passing := next(filter(None, (each.next_deed() for each in self.agreements)), None):
                return passing
        return f"they did not come within {self._limit()}" if waited > self.seconds else None

    @contextlib.contextmanager
    def _reaching_store(self) -> Iterator[None]:
        try:
            yield
        except _dist.DistError as error:
            self.fail(f"the store is gone, as when rank 0 has ended: {str(error).splitlines()[0]}")

    def _wait_for(self, store: Any, key: str, ranks: Iterable[int], seconds: float) -> list[int]:
        """Gives those that have not come."""
        store.set(f"{key}/{self.rank}", "")
        missing, start = list(ranks), time.monotonic()
        while True:
            while missing and store.check([f"{key}/{missing[-1]}"]):
                missing.pop()
            waited = time.monotonic() - start
            if not missing or waited >= seconds:
                return [rank for rank in missing if not store.check([f"{key}/{rank}"])]
            if self.store.check([_FAULT]):
                self.fail("another rank has failed")
            time.sleep(min(0.001 + waited / 10, _WATCH_SECONDS))

    def _limit(self) -> str:
        return f"{self.seconds:g} s, the timeout of init_process_group"

    def _longest_wait(self) -> tuple[str, float]:
        now = time.monotonic()
        waits = list(self._waits.values())
        what, start = min(waits, key=lambda wait: wait.start, default=("", now))
        return what, now - start

    def _watch_clock(self) -> None:
        while not self._left.wait(_WATCH_SECONDS):
            what, waited = self._longest_wait()
            if waited > self.seconds:
                self._end(
                    f"it has waited on {what} for over {self._limit()}. Another rank has "
                    "stalled, or has not come to the same collective."
                )

    def _watch_store(self) -> None:
        while not self._left.wait(_WATCH_SECONDS):
            with contextlib.suppress(RuntimeError):
                if self.show_presence is not None:
                    self.show_presence()
                if self._longest_wait()[1] > _WATCH_SECONDS and self.store.check([_FAULT]):
                    self._end(self.store.get(_FAULT).decode())

    def _end(self, cause: str) -> NoReturn:
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os.write(2, f"wholeop ends rank {self.rank}: {cause}\n".encode(errors="replace"))
        os._exit(1)


class Refusals(NamedTuple):
    """How a rank says, before it takes part in one collective, that it refuses the batch."""

    peers: Peers
    store: Any
    key: str

    def send(self, kind: int, message: str) -> None:
        told = f"{kind} rank {self.peers.rank} refused the batch, and so all do: {message}"
        self.peers.exchange(self.store, self.key, "", told)

    def receive(self) -> tuple[int, str] | None:
        with self.peers.using_store():
            if not self.store.check([self.key]):
                return None
            kind, message = self.store.get(self.key).decode().split(" ", 1)
        return int(kind), message


class Agreement:
    """Checks that the ranks do the same things in the same order, and waits for none of them.

    The first to come writes down what it does. One that differs raises before it sends anything.
    """

    def __init__(self, peers: Peers, store: Any, noun: str, remedy: str) -> None:
        self._peers = peers
        self._store = store
        self._noun = noun
        self._remedy = remedy
        self._count = 0
        self._written: dict[int, str] = {}
        self._has_ended = False
        peers.agreements.append(self)

    def require(self, deed: str, line: str = "") -> None:
        slot = self._count % _REMEMBERED
        self._count += 1
        place = f"rank {self._peers.rank}" + (f" at {line}" if line else "")
        first = self._written[slot] = self._peers.exchange(
            self._store,
            f"agreed/{slot}",
            self._written.get(slot, ""),
            f"{self._count}\n{threading.current_thread().name!r}\n{deed}\n{place}",
        )
        count, _, other_deed, other_place = first.split("\n", 3)
        if (count, other_deed) != (str(self._count), deed):
            self._peers.fail(
                f"the ranks differ in {self._noun} number {self._count}: {place} has {deed}, but "
                f"{other_place} has {other_deed}. {self._remedy}"
            )

    def refusals(self) -> Refusals:
        """For what was last required."""
        return Refusals(self._peers, self._store, f"refused/{self._count}")

    def end(self) -> None:
        """The rank that holds the store may have exited by now."""
        self._has_ended = True
        with contextlib.suppress(RuntimeError):
            self._store.set(_ENDED, str(self._peers.rank))

    def next_deed(self) -> str | None:
        """What this rank has yet to do, if the main thread of another has done it already."""
        if self._has_ended:
            return None
        if self._store.check([_ENDED]):
            return f"rank {self._store.get(_ENDED).decode()} has gone on to destroy_process_group"
        key = f"agreed/{self._count % _REMEMBERED}"
        if not self._store.check([key]):
            return None
        count, thread, deed, place = self._store.get(key).decode().split("\n", 3)
        is_next = (count, thread) == (str(self._count + 1), repr(threading.main_thread().name))
        return f"{place} has gone on to its next {self._noun} ({deed})" if is_next else None


def _named(ranks: list[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"rank{'s' * (len(ranks) > 1)} {shown}"
