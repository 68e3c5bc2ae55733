"""Times each workload with every contender in a process of its own, in interleaved rounds."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch

from workloads import CONTENDERS, WORKLOADS

# wholeop compiles in its first three steps.
WARM_UP_RUNS = 4
SHORTEST_ROUND = 0.1
# Idle thread pools spin for a while, and would slow the next contender.
SETTLING_TIME = 0.05


def serve(name: str, connection: Connection) -> None:
    """Prepares a workload on getting its name, and times a round on getting None."""
    contender = CONTENDERS[name]
    with contextlib.ExitStack() as stack:
        if contender.device != "cpu" or contender.tuned:
            import wholeop.engine.allocator

            stack.enter_context(wholeop.options(**contender.options))
            if contender.tuned:
                wholeop.engine.allocator.keep_freed_memory()
        stack.enter_context(contextlib.suppress(EOFError))
        while True:
            if workload := connection.recv():
                torch.manual_seed(0)
                torch.compiler.reset()  # It stops compiling after a few versions of a function.
                run = WORKLOADS[workload](contender)
                for _ in range(WARM_UP_RUNS):
                    run()
                connection.send(None)
                continue
            start, runs = time.perf_counter(), 0
            while time.perf_counter() - start < SHORTEST_ROUND:
                run()
                runs += 1
            connection.send((time.perf_counter() - start) / runs)


@contextlib.contextmanager
def workers() -> Iterator[dict[str, Connection]]:
    context = multiprocessing.get_context("spawn")
    connections = {}
    with contextlib.ExitStack() as stack:
        for name in CONTENDERS:
            connections[name], theirs = context.Pipe()
            process = context.Process(target=serve, args=(name, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(connections[name].close)
        yield connections


def ask(connection: Connection, request: str | None) -> float:
    time.sleep(SETTLING_TIME)
    connection.send(request)
    return connection.recv()


def report(names: list[str], rounds: int) -> None:
    ours, *peers = CONTENDERS
    print("Each ratio is that contender's time over wholeop's: the median of the rounds.\n")
    print(f"{'':<22}{ours + ' ms':>12}" + "".join(f"{peer:>13}" for peer in peers))
    with workers() as connections:
        for workload in names:
            for connection in connections.values():
                ask(connection, workload)
            times = [{name: ask(c, None) for name, c in connections.items()} for _ in range(rounds)]
            ratios = [statistics.median(t[peer] / t[ours] for t in times) for peer in peers]
            milliseconds = 1e3 * statistics.median(t[ours] for t in times)
            row = "".join(f"{ratio:>12.2f}x" for ratio in ratios)
            print(f"{workload:<22}{milliseconds:>12.2f}{row}", flush=True)
