"""Cuts, the program cache and donation."""

import ctypes
import gc
import signal
import threading

import pytest
import torch

import wholeop
from support import DEVICE, run_python, sample
from wholeop.engine import xla


def counts():
    metrics = wholeop.metrics()
    return metrics.compiles, metrics.executions


@pytest.mark.parametrize("wait", [False, True])
def test_sync_runs_everything_once(wait):
    x = sample(3).to(DEVICE)
    a, b = x + 1, x * 2
    assert wholeop.metrics().executions == 0
    wholeop.sync(wait=wait)
    wholeop.sync(wait=wait)
    torch.testing.assert_close([a.cpu(), b.cpu()], [x.cpu() + 1, x.cpu() * 2])
    assert wholeop.metrics().executions == 1


def test_a_read_runs_its_ancestors_and_keeps_the_live_ones():
    x = sample(3).to(DEVICE)
    middle, unrelated = x.exp(), x.sin()
    middle.sum().item()
    assert "exponential" not in wholeop.stablehlo(middle)
    assert "sine" in wholeop.stablehlo(unrelated)


def test_a_read_runs_a_pending_backward_pass():
    x = sample(3).to(DEVICE).requires_grad_()
    loss = x.sin().sum()
    loss.backward()
    loss.item()
    torch.testing.assert_close(x.grad.cpu(), x.detach().cpu().cos())
    assert wholeop.metrics().executions == 1


@pytest.mark.compiled
def test_a_scalar_becomes_an_argument_once_it_changes(programs):
    x = sample(2, 9)
    for scale in (2.0, 3.0, 0.0, -0.0, 2.0, 1.5):
        found = ((x.to(DEVICE) * scale).reciprocal() + 7).cpu()
        torch.testing.assert_close(found, (x * scale).reciprocal() + 7)
    assert counts() == (2, 6)
    assert "dense<2.0" in programs[0]
    assert "dense<3.0" not in programs[1]
    assert "dense<7.0" in programs[1]


def test_a_changing_exponent_keeps_eagers_roots():
    x = torch.tensor([-torch.inf, -2.0, -0.0, 3.0, 4.0, 5.0, 6.0])
    for exponent in (2.0, 3.0, 0.5, -0.5):
        torch.testing.assert_close((x.to(DEVICE) ** exponent).cpu(), x**exponent, equal_nan=True)


def test_a_buffer_that_something_still_reads_is_not_donated():
    start = sample(5)
    state = start.to(DEVICE)
    pending, twin = state * 3, state.clone()
    state.sub_(2)
    torch.testing.assert_close(state.cpu(), start - 2)
    torch.testing.assert_close([pending.cpu(), twin.cpu()], [start * 3, start])


def test_an_op_does_not_take_the_program_of_its_in_place_twin():
    a, b = sample(4), sample(4)
    x, y = a.to(DEVICE), b.to(DEVICE)
    x.mul_(y).cpu()
    torch.testing.assert_close([(x * y).cpu(), x.cpu()], [a * b * b, a * b])


def test_the_host_and_the_device_share_no_memory():
    source = torch.zeros(4096)
    x = source.to(DEVICE)
    source += 1
    copy = x.cpu()
    x.add_(2)
    copy += 5
    assert (x.cpu().unique().tolist(), copy.unique().tolist()) == ([2], [5])


@pytest.mark.both_ways
def test_buffers_are_freed():
    def allocated():
        class Totals(ctypes.Structure):
            _fields_ = [("bytes", ctypes.c_size_t * 10)]

        count = ctypes.CDLL(None).mallinfo2
        count.restype = Totals
        gc.collect()
        totals = count().bytes
        return totals[4] + totals[7]  # Mapped, and in use on the heap.

    size = 2**26
    x = torch.ones(size // 4)
    total = (x.to(DEVICE) * 2).sum()
    before = allocated()
    total.item()
    assert allocated() < before - size / 2


@pytest.mark.compiled
def test_a_long_chain_is_cut_and_reuses_its_programs():
    x = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    for _ in range(20_000):
        x = ~x
    assert x.tolist() == [0, 0]
    compiles, executions = counts()
    assert compiles <= 3 < executions


def test_two_threads():
    results = {}

    def work(scale):
        x = torch.ones(3, device=DEVICE, requires_grad=True)
        for _ in range(50):
            (x * scale).sum().backward()
            wholeop.sync()
        results[scale] = x.grad.tolist()

    threads = [threading.Thread(target=work, args=(scale,)) for scale in (2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {2: [100] * 3, 3: [150] * 3}


def fail(*_):
    raise RuntimeError("out of luck")


@pytest.mark.compiled
def test_a_failed_compile_leaves_tensors_as_they_were(monkeypatch):
    x = torch.ones(3, 1, 11).to(DEVICE).add_(1)
    with monkeypatch.context() as patch:
        patch.setattr(xla.Engine, "compile", fail)
        with pytest.raises(RuntimeError, match="out of luck"):
            wholeop.sync()
    assert x.cpu().unique().tolist() == [2]


@pytest.mark.compiled
def test_the_outputs_of_a_failed_run_are_computed_only_if_they_are_read(monkeypatch):
    x = torch.ones(3).to(DEVICE)
    y = x + 1
    later = y * 2
    with monkeypatch.context() as patch:
        patch.setattr(xla.Engine, "run", fail)
        with pytest.raises(RuntimeError, match="out of luck"):
            y.cpu()
        wholeop.sync()
    assert (later.tolist(), y.tolist()) == ([4] * 3, [2] * 3)


@pytest.mark.compiled
def test_an_interrupt_after_the_run_loses_nothing(monkeypatch):
    run = xla.Engine.run

    def interrupted(*arguments):
        run(*arguments)
        signal.raise_signal(signal.SIGINT)

    x = torch.ones(3).to(DEVICE).add_(1)
    with monkeypatch.context() as patch:
        patch.setattr(xla.Engine, "run", interrupted)
        with pytest.raises(KeyboardInterrupt):
            wholeop.sync()
    assert x.tolist() == [2] * 3


def test_a_forked_child_gets_an_error_and_exit_is_clean_with_work_pending():
    result = run_python(
        "-c",
        """
import os, torch, wholeop
x = torch.ones(3).to("wholeop").requires_grad_()
if os.fork() == 0:
    try:
        x.sum().item()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
x.sin().sum().backward()
""",
    )
    assert result.returncode == 0, result.stderr
    assert "forked child" in result.stdout


def test_an_optimizer_on_the_cpu_leaves_the_device_alone():
    pending = torch.ones(2, device=DEVICE)
    torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
    assert wholeop.metrics().executions == 0
    assert pending.tolist() == [1, 1]
