"""Runs each contender in a process of its own, and has them take turns."""

import contextlib
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from contenders import CONTENDERS, Contender, Run

# wholeop plans its calls in the first step, knows the step from the third, and grows its heap.
WARM_UP_RUNS = 3
SHORTEST_ROUND = 0.1
# Idle thread pools spin for a while, and would slow the next contender.
SETTLING_TIME = 0.05

Rounds = list[dict[str, float]]


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class Session:
    """What a contender's process does."""

    def __init__(self, contender: Contender) -> None:
        self.contender = contender
        self.run: Run = lambda: None

    def prepare(self, build: Callable[..., Run], *arguments: Any) -> float:
        """Gives the time of the first run."""
        torch.manual_seed(0)
        self.run = build(self.contender, *arguments)
        return [seconds(self.run) for _ in range(WARM_UP_RUNS)][0]  # noqa: RUF015

    def time_once(self) -> float:
        return seconds(self.run)

    def time_round(self) -> float:
        times = [seconds(self.run)]
        while sum(times) < SHORTEST_ROUND:
            times.append(seconds(self.run))
        return statistics.mean(times)

    def peak_mib(self) -> float:
        # getrusage would count the parent's peak too.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    def metrics(self) -> Any:
        """Of one more run."""
        import wholeop

        wholeop.reset_metrics()
        self.run()
        return wholeop.metrics()


def serve(name: str, connection: Connection) -> None:
    # XLA's pool has a thread for each CPU that the process may use.
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    session = Session(CONTENDERS[name])
    with session.contender.settings(), contextlib.suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            connection.send(method(session, *arguments))


class Worker:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __call__(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of the process's Session."""
        time.sleep(SETTLING_TIME)
        return self.start(method, *arguments)()

    def start(self, method: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Gives what waits for the result."""
        self._connection.send((method, arguments))
        return self._connection.recv


@contextlib.contextmanager
def workers(names: Iterable[str], program_cache: str | None = None) -> Iterator[dict[str, Worker]]:
    """Fresh processes. Their compile caches start empty, unless a folder is given for ours."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        folders = {"TORCHINDUCTOR_CACHE_DIR": cache, "WHOLEOP_CACHE_DIR": program_cache or cache}
        stack.enter_context(mock.patch.dict(os.environ, folders))
        started = {}
        for name in names:
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(name, theirs))
            with mock.patch.dict(os.environ, CONTENDERS[name].environment):
                process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(ours.close)
            started[name] = Worker(ours)
        # Nothing is timed until all have finished their imports.
        for worker in started.values():
            worker(Session.peak_mib)
        yield started


def take_turns(started: dict[str, Worker], rounds: int, **others: Callable[[], float]) -> Rounds:
    """`others` are measured once in each round too."""
    return [
        {name: worker(Session.time_round) for name, worker in started.items()}
        | {name: measure() for name, measure in others.items()}
        for _ in range(rounds)
    ]


def ratio(rounds: Rounds, name: str) -> float:
    """That contender's time over wholeop's."""
    return statistics.median(times[name] / times["wholeop"] for times in rounds)


def milliseconds(rounds: Rounds) -> float:
    return 1e3 * statistics.median(times["wholeop"] for times in rounds)


def print_row(*cells: object) -> None:
    """Of a Markdown table."""
    print(
        "|",
        " | ".join(f"{x:,.2f}" if isinstance(x, float) else str(x) for x in cells),
        "|",
        flush=True,
    )


def print_head(title: str, *names: str) -> None:
    print(f"\n## {title}\n")
    print_row(*names)
    print_row("---", *["---:"] * (len(names) - 1))
