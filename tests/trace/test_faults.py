"""Interrupts, failed allocations, forks, threads and exit."""

import copy
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import wholeop
from support import DEVICE, interrupt_at, run_python, sample
from wholeop.engine import xla


@pytest.mark.compiled
def test_ctrl_c_anywhere_in_a_run_or_a_read_loses_nothing():
    x = torch.zeros(7, 1, 3).to(DEVICE)
    x.add_(1).cpu()
    for count in range(1, 1000):
        x.add_(1)
        try:
            sys.setprofile(interrupt_at(count))
            x.cpu()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            sys.setprofile(None)
        assert x.cpu().unique().tolist() == [count + 1]
    assert 10 < count < 999


def test_ctrl_c_while_the_engine_starts():
    script = """
import signal, sys, torch, wholeop

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "jax._src.core":
        signal.raise_signal(signal.SIGINT)

sys.addaudithook(interrupt)
try:
    torch.ones(2).to("wholeop")
except KeyboardInterrupt:
    print((torch.ones(2).to("wholeop") + 1).tolist())
"""
    result = run_python("-c", script)
    assert result.stdout == "[2.0, 2.0]\n", result.stderr


def test_ctrl_c_in_backward_leaves_the_device_usable():
    def interrupt(_):
        raise KeyboardInterrupt

    x = torch.ones(3, device=DEVICE, requires_grad=True)
    y = x * 2
    y.register_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        y.sum().backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3] * 3


@pytest.mark.parametrize("keep", [True, False], ids=["result", "temporary"])
def test_a_failed_allocation_leaves_the_device_usable(keep):
    kept = torch.ones(3).to(DEVICE)
    side = torch.ones(1, 1).to(DEVICE).expand(2**24, 1)
    huge = side @ side.T
    result = huge if keep else huge @ side
    del huge
    with pytest.raises(torch.OutOfMemoryError, match=r"(?i)out of memory"):
        wholeop.sync()
    wholeop.sync()
    with pytest.raises(torch.OutOfMemoryError):
        result[0, 0].item()
    assert (kept + 1).tolist() == [2] * 3


def train(model, optimizer_class, device):
    model = copy.deepcopy(model).to(device)
    optimizer = optimizer_class(model.parameters(), lr=0.05)
    for step in range(6):
        optimizer.zero_grad()
        model(torch.full((2, 3), step / 4, device=device)).square().mean().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def test_two_threads_train_at_once():
    jobs = [(nn.Linear(3, 4), torch.optim.AdamW), (nn.Linear(3, 2), torch.optim.SGD)]
    with ThreadPoolExecutor(2) as pool, wholeop.options(strict=True):
        found = list(pool.map(lambda job: train(*job, DEVICE), jobs))
    torch.testing.assert_close(found, [train(*job, "cpu") for job in jobs])


def in_forked_child(function):
    """What it returns, or the message of its RuntimeError."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def report():
        try:
            sender.send(function())
        except RuntimeError as error:
            sender.send(str(error))

    child = context.Process(target=report)
    child.start()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def work_on_the_cpu():
    torch.manual_seed(1)
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    torch.optim.SGD([weight], lr=0.5).step()
    return weight.tolist()


@pytest.mark.parametrize("is_busy", [False, True])
@pytest.mark.compiled
def test_a_forked_child_may_use_the_cpu_alone(is_busy, monkeypatch):
    x = sample(3).to(DEVICE) + 1
    wholeop.sync()
    inside, forked = threading.Event(), threading.Event()
    download = xla.Engine.download

    def held_up(*arguments):
        inside.set()
        forked.wait()
        download(*arguments)

    with ThreadPoolExecutor(1) as pool:
        if is_busy:
            monkeypatch.setattr(xla.Engine, "download", held_up)
            pool.submit(x.cpu)
            inside.wait()
        try:
            for use in (x.tolist, lambda: (x + 1).tolist(), lambda: torch.ones(1).to(DEVICE)):
                assert "forked child" in in_forked_child(use)
            assert in_forked_child(work_on_the_cpu) == [0.5]
        finally:
            forked.set()
    assert (x - x).tolist() == [0] * 3


def test_exit_is_clean_with_daemon_threads_at_work():
    script = """
import atexit, itertools, queue, threading, torch
questions, answers, started = queue.Queue(), queue.Queue(), threading.Barrier(3)
atexit.register(lambda: (questions.put(2), print(answers.get())))
import wholeop

def answer():
    while True:
        answers.put(torch.ones(questions.get(), device="wholeop").tolist())

def work(sizes):
    x = torch.ones(1, device="wholeop", requires_grad=True)
    for step, size in enumerate(sizes):
        x.expand(size).sin().sum().backward()
        wholeop.sync()
        if step == 1:
            started.wait()

threading.Thread(target=answer, daemon=True).start()
for sizes in (itertools.count(1), itertools.repeat(3)):
    threading.Thread(target=work, args=(sizes,), daemon=True).start()
started.wait()
"""
    result = run_python("-c", script)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[1.0, 1.0]\n", "")
