"""What other threads can do while one thread's program is compiled or run."""

import contextlib
import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import wholeop
from support import DEVICE
from wholeop.engine import xla

pytestmark = pytest.mark.compiled
PATIENCE = 60


@contextlib.contextmanager
def held_in(stage, work):
    """Starts `work` on another thread, which stays in that method of the engine for the block."""
    original = getattr(xla.Engine, stage)
    arrived, released = threading.Event(), threading.Event()

    def held(*arguments):
        if not arrived.is_set():
            arrived.set()
            assert released.wait(PATIENCE), "the other thread was kept from recording"
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as pool:
        patch.setattr(xla.Engine, stage, held)
        future = pool.submit(work)
        assert arrived.wait(PATIENCE)
        try:
            yield future
        finally:
            released.set()


@pytest.mark.parametrize(("stage", "size"), [("compile", 131), ("run", 137)])
def test_a_thread_uploads_and_records_during_anothers_program(stage, size):
    shared = torch.ones(size).to(DEVICE) * 2
    with held_in(stage, lambda: (shared + 1).sum().item()) as other:
        own = torch.arange(3.0).to(DEVICE) * 2
        derived = shared * 5
    assert other.result() == 3 * size
    assert (own.tolist(), derived.sum().item()) == ([0, 2, 4], 10 * size)


def test_a_write_during_anothers_run_is_kept():
    """The other thread's op first runs a program, to check its indices."""
    table = torch.zeros(4).to(DEVICE)
    one = torch.ones(1).to(DEVICE)

    def scatter():
        table.index_put_((torch.tensor([7]).to(DEVICE) ^ 6,), one)

    with held_in("run", scatter) as other:
        table[3] = 5
    other.result()
    assert table.tolist() == [0, 1, 0, 5]


def test_an_op_on_a_value_that_a_running_program_refuses_gets_the_error():
    ones = torch.ones(3).to(DEVICE)
    made = []

    def refused():
        made.append(ones[(ones * 9).long()])
        wholeop.sync()

    with ThreadPoolExecutor(1) as user:
        with held_in("run", refused) as other:
            use = user.submit(lambda: (made[0] + 1).tolist())
        for future in (other, use):
            with pytest.raises(IndexError, match="index 9"):
                future.result()


def test_threads_that_share_a_tensor_lose_no_update():
    total = torch.zeros(4).to(DEVICE)

    def count(place):
        for _ in range(100):
            index = torch.tensor([place ^ 1]).to(DEVICE) ^ 1
            total.index_add_(0, index, torch.ones(1, device=DEVICE))
            total[place].item()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert total.tolist() == [100] * 4


def test_a_thread_has_ended_once_it_is_joined(monkeypatch):
    """Here it lingers below Python, in the destructor of a thread-local that C++ has registered."""
    libc = ctypes.CDLL(None)
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", reported.append)
    x = torch.ones(2).to(DEVICE)

    def work():
        x.add_(1)
        x[(x * 9).long()]
        x.add_(1)
        libc["__cxa_thread_atexit_impl"](libc.sleep, ctypes.c_void_p(2), libc.sleep)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    wholeop.sync()
    assert x.tolist() == [2, 2]
    assert "index 18 is out of range" in str(reported[-1].exc_value)
