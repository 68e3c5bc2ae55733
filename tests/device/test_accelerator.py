"""Pinned memory, data loaders, streams, events and the rest of torch.accelerator."""

import gc
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import wholeop
from support import DEVICE, sample


def test_pinned_memory():
    x = sample(4, 3)
    pinned = x.pin_memory()
    assert (x.is_pinned(), pinned.is_pinned(), pinned[2:].is_pinned()) == (False, True, True)
    assert pinned.pin_memory() is pinned
    assert torch.from_numpy(pinned.numpy()[1:]).is_pinned()
    assert not pinned.clone().is_pinned()
    assert torch.zeros(3, pin_memory=True).is_pinned()
    assert x.untyped_storage().pin_memory().is_pinned()

    moved = pinned.to(DEVICE, non_blocking=True)
    pinned.zero_()
    assert not moved.is_pinned()
    assert torch.equal(moved.to("cpu", non_blocking=True), x)
    assert torch.equal(pinned.copy_(moved, non_blocking=True), x)
    with pytest.raises(RuntimeError, match="cannot pin"):
        moved.pin_memory()


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_data_loader_pins_and_does_not_warn(workers, start):
    total = torch.zeros(()).to(DEVICE)
    data = TensorDataset(torch.arange(8.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "This DataLoader will create")
        # From 3.12 on, Python says this of any fork beside another thread, such as PyTorch's own.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        # Other tests start JAX's own backends in this process.
        warnings.filterwarnings("ignore", r"os.fork\(\) was called", RuntimeWarning)
        settings = {"num_workers": workers, "multiprocessing_context": start}
        for (batch,) in DataLoader(data, 2, shuffle=True, pin_memory=True, **settings):
            assert batch.is_pinned()
            total += batch.to(DEVICE, non_blocking=True).sum()
            wholeop.sync()
    assert total.item() == 28
    assert [str(warning.message) for warning in caught] == []


def test_the_one_device():
    accelerator = torch.accelerator
    assert accelerator.current_accelerator(check_available=True).type == DEVICE
    assert (accelerator.device_count(), accelerator.current_device_index()) == (1, 0)
    torch.wholeop.set_device(f"{DEVICE}:0")
    with accelerator.device_index(0), torch.device(DEVICE):
        assert torch.tensor([1.0]).device == torch.device(DEVICE, 0)
    with pytest.raises(RuntimeError, match="no device wholeop:1"):
        accelerator.set_device_index(1)
    dtypes = accelerator.get_device_capability()["supported_dtypes"]
    assert {torch.bfloat16, torch.complex128} <= dtypes
    assert torch.qint8 not in dtypes


def test_a_side_stream_keeps_the_order():
    x = torch.ones(3, device=DEVICE)
    main, side = torch.accelerator.current_stream(), torch.wholeop.Stream()
    side.wait_stream(main)
    with side, torch.wholeop.stream(side):
        x.mul_(2).record_stream(side)
    main.wait_event(side.record_event())
    assert wholeop.metrics().executions == 0
    assert (x + 1).tolist() == [3] * 3
    assert main.query()


@pytest.mark.parametrize(
    "wait",
    [
        torch.accelerator.synchronize,
        torch.wholeop.synchronize,
        lambda: torch.accelerator.current_stream().synchronize(),
        lambda: torch.accelerator.current_stream().record_event().synchronize(),
    ],
)
def test_waiting_runs_the_pending_work(wait):
    x = torch.ones(3, device=DEVICE)
    wait()
    assert wholeop.metrics().executions == 1
    assert "constant" not in wholeop.stablehlo(x)


def test_timed_events_enclose_the_work_between_them():
    start, end = (torch.Event(DEVICE, enable_timing=True) for _ in range(2))
    before = time.perf_counter()
    start.record()
    x = torch.ones(3, device=DEVICE)
    time.sleep(0.01)
    end.record()
    assert wholeop.metrics().executions == 1
    assert 10 <= start.elapsed_time(end) <= 1000 * (time.perf_counter() - before)
    assert x.tolist() == [1] * 3


def test_memory_statistics_count_living_storages():
    accelerator = torch.accelerator
    gc.collect()
    accelerator.reset_peak_memory_stats()
    start = accelerator.memory_allocated()
    x = torch.empty(1000, device=DEVICE)
    view = x[1:]
    del x
    assert torch.wholeop.memory_allocated() == start + 4000
    del view
    accelerator.empty_cache()
    accelerator.empty_host_cache()
    assert accelerator.memory_allocated() == start
    assert accelerator.max_memory_allocated() == start + 4000
