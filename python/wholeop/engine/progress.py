"""Shows on a terminal that a long compile is going on."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE_SECONDS = 1.0
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def shown(activity: str) -> Iterator[None]:
    """The line counts seconds, since XLA does not say how far it is, and is erased at the end."""
    stream = sys.stderr
    try:
        is_terminal = stream.isatty()
    except (AttributeError, ValueError):  # There is none, or it is closed.
        is_terminal = False
    if not is_terminal:
        yield
        return
    start, done = time.monotonic(), threading.Event()

    def count() -> None:
        if done.wait(_PATIENCE_SECONDS):
            return
        with contextlib.suppress(OSError, ValueError):
            while not done.is_set():
                line = f"wholeop: {activity}, {time.monotonic() - start:.0f} s"
                print(_CLEAR_LINE + line, end="", file=stream, flush=True)
                done.wait(1)
            print(_CLEAR_LINE, end="", file=stream, flush=True)

    counter = threading.Thread(target=count, name="wholeop progress", daemon=True)
    counter.start()
    try:
        yield
    finally:
        done.set()
        counter.join()
