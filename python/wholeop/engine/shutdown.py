"""Stops the daemon threads that use the device before the interpreter is taken down.

Python ends such a thread wherever it next asks for the GIL. Inside PyTorch or XLA, that aborts the
process. So each is sent SystemExit first, which unwinds it as Ctrl-C would.
"""

import atexit
import ctypes
import threading
import time

from wholeop import _native

_PATIENCE_SECONDS = 10
_POLL_SECONDS = 0.1

_users: set[int] = set()


def note_thread() -> None:
    if not _users:
        # Other exit handlers may still count on the threads. Python lets go of the arguments of
        # handlers once all of them have run.
        atexit.register(lambda _: None, _StopsThreadsWhenFreed())
    _users.add(threading.get_ident())


class _StopsThreadsWhenFreed:
    def __del__(self) -> None:
        threads = [t for t in threading.enumerate() if t.daemon and t.ident in _users]
        # Those that Python did not start, such as autograd's, do only what another waits for.
        threads = [t for t in threads if not isinstance(t, threading._DummyThread)]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while threads and time.monotonic() < deadline:
            for thread in threads:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
                )
            _native.metrics()  # This takes the lock, so it waits for a compile or a run.
            used = time.process_time()
            threads[0].join(_POLL_SECONDS)
            # A thread that sleeps, or waits on a queue, does not notice. It does no harm either.
            if threads[0].is_alive() and time.process_time() - used < _POLL_SECONDS / 100:
                return
            threads = [thread for thread in threads if thread.is_alive()]
