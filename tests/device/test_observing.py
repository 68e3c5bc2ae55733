"""The profiler, threads and affinity, and the doctor."""

import json
import os
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch import nn

import wholeop
from support import DEVICE, interpreting, sample
from wholeop import _patches, cli
from wholeop.engine import cache


@pytest.mark.compiled
@pytest.mark.parametrize(("when", "width"), [("never", 257), ("always", 259)])
def test_the_profiler_shows_each_stage_and_each_kernel(when, width, tmp_path):
    # XLA runs the branches on its own threads.
    branches = [nn.Sequential(nn.Linear(256, width), nn.SiLU()).to(DEVICE) for _ in range(4)]
    optimizer = torch.optim.AdamW(nn.ModuleList(branches).parameters())
    kernel = wholeop.kernel("composite.silu")(nn.functional.silu) if when == "never" else None
    try:
        with interpreting(when), torch.profiler.profile() as profile:
            x = sample(256, 256).to(DEVICE)
            loss = sum(branch(x).softmax(1).square().sum() for branch in branches)
            loss.backward()
            optimizer.step()
            loss.item()
    finally:
        if kernel is not None:
            kernel.remove()
    counts = Counter({event.key: event.count for event in profile.key_averages()})
    metrics = wholeop.metrics()
    assert counts["wholeop::run"] == metrics.executions
    # With a user's kernel, the update is a program of its own. Another fills its state.
    assert counts["wholeop::compile"] == metrics.compiles == (3 if kernel else 0)
    assert counts["wholeop::record"] > 50
    stages = ("plan", "cut", "fuse", "lower" if kernel else "prepare", "upload", "download")
    assert all(counts[f"wholeop::{stage}"] for stage in stages)
    kernels = {k.rpartition(":")[2]: n for k, n in counts.items() if "wholeop::kernel::" in k}
    assert kernels == metrics.kernels
    assert "adamw" in kernels

    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    runs = [event for event in events if event.get("name") == "wholeop::run"]
    starts = [event["ts"] for event in events if "wholeop::kernel::" in event.get("name", "")]
    assert len(runs) == (3 if kernel else 2)
    assert starts
    assert all(any(0 <= start - run["ts"] <= run["dur"] for run in runs) for start in starts)


def test_free_and_total_memory():
    free, total = torch.accelerator.get_memory_info()
    assert 0 < free <= total == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def cpu_times():
    tasks = Path("/proc/self/task").iterdir()
    return Counter({int(t.name): int((t / "schedstat").read_text().split()[0]) for t in tasks})


def busy_threads(x):
    """Those that do at least a tenth of the work on a chain of products, which is checked."""

    def work():
        y = x
        for _ in range(4):
            y = y @ x
        assert y.trace().item() == len(x)

    work()
    time.sleep(0.05)  # Idle threads spin for a while.
    before = cpu_times()
    work()
    used = cpu_times() - before
    return [thread for thread, spent in used.items() if spent > used.total() / 10]


@pytest.mark.parametrize("when", ["never", "always"])
def test_the_thread_count_and_the_affinity_are_followed(when):
    threads, cpus = torch.get_num_threads(), os.sched_getaffinity(0)
    x = torch.eye(1024).to(DEVICE)
    busy_threads(x)
    try:
        with interpreting(when):
            torch.set_num_threads(1)
            assert len(busy_threads(x)) == 1
            torch.set_num_threads(threads)
            if when == "never":
                os.sched_setaffinity(0, {max(cpus)})
                assert [os.sched_getaffinity(t) for t in busy_threads(x)] == [{max(cpus)}]
    finally:
        torch.set_num_threads(threads)
        os.sched_setaffinity(0, cpus)
    assert (x + 1).sum().item() == 1024 * 1025


def test_the_doctor(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "current", cache.Cache(tmp_path, 2**30))
    cli.main(["doctor"])
    printed = capsys.readouterr().out
    rows = {line[:19].strip(): line[19:] for line in printed.splitlines()}
    assert all(text in printed for x in _patches.TABLE for text in (x.reason, *x.targets))
    assert rows["torch"].startswith(torch.__version__.partition("+")[0])
    assert {"wholeop", "jaxlib", "python", "instruction set", "threads"} <= rows.keys()
    assert rows["platform"] == "cpu"
    assert rows["cache"] == f"{tmp_path} (0 programs, 0.0 of 1,024 MiB)"
    assert rows["self-test"].startswith("passed")


def test_the_doctor_finds_a_wrong_kernel(capsys):
    kernel = wholeop.kernel("composite.gelu")(lambda x, approximate: x.relu())
    try:
        with pytest.raises(SystemExit, match="1"):
            cli.main(["doctor"])
    finally:
        kernel.remove()
    assert "FAILED: AssertionError" in capsys.readouterr().out
