"""Runs cases in child processes, so that a crash or a hang costs one case."""

import multiprocessing
import time
from multiprocessing.connection import wait

TIME_LIMIT = 600
# Compiled programs pile up, so a worker is replaced after this many cases.
CASES_PER_WORKER = 150


def _serve(connection, cases, run):
    for index in iter(connection.recv, None):
        connection.send(run(cases[index]))


class _Worker:
    def __init__(self, cases, run):
        # The parent has not started XLA, so it may fork.
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, cases, run), daemon=True)
        self.process.start()
        theirs.close()
        self.served = 0

    def start(self, index):
        self.index, self.started = index, time.monotonic()
        self.served += 1
        self.connection.send(index)

    def outcome(self):
        """None while it is still at work."""
        if not self.connection.poll():
            is_late = time.monotonic() - self.started > TIME_LIMIT
            return ("crash", f"no answer in {TIME_LIMIT} s") if is_late else None
        try:
            return self.connection.recv()
        except EOFError:
            self.process.join()
            return "crash", f"exit code {self.process.exitcode}"

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


def outcomes(cases, run, jobs):
    """Yields (case, status, detail, seconds) as each ends."""
    waiting = list(range(len(cases)))[::-1]
    busy, idle = [], []
    while waiting or busy:
        while waiting and len(busy) < jobs:
            busy.append(idle.pop() if idle else _Worker(cases, run))
            busy[-1].start(waiting.pop())
        wait([worker.connection for worker in busy], timeout=1)
        for worker in list(busy):
            if (outcome := worker.outcome()) is None:
                continue
            busy.remove(worker)
            if outcome[0] == "crash" or worker.served >= CASES_PER_WORKER:
                worker.stop()
            else:
                idle.append(worker)
            yield cases[worker.index], *outcome, time.monotonic() - worker.started
    for worker in idle:
        worker.stop()
