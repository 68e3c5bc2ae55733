"""torch_xla's own calls, in a world of one."""

import collections
import contextlib
import copy
import dataclasses
import gc
import importlib.util
import io
import json
import pkgutil
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.debug.profiler as xp
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
import torch_xla.utils.utils as xu
from torch import nn
from torch.testing import assert_close
from torch_xla.test import test_utils

import wholeop
from support import ROOT
from wholeop.engine import cache

Pair = collections.namedtuple("Pair", ["x", "y"])


@dataclasses.dataclass(frozen=True)
class Batch:
    pair: Pair
    extra: dict


def refused(reason):
    return pytest.raises(ValueError, match=reason)


def printed(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return output.getvalue()


def check_a_data_parallel_script_trains_as_on_the_cpu():
    host = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2))
    batches = xu.SampleGenerator((torch.randn(3, 4), torch.tensor([0, 1, 1])), 4)
    model, losses = copy.deepcopy(host), []

    def main(index, rate):
        assert (index, xr.world_size(), xr.global_ordinal()) == (0, 1, 0)
        dist.init_process_group("xla", init_method="xla://")
        xm.broadcast_master_param(model.to("xla"))
        wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate)

        @torch_xla.compile
        def step(x, y):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(wrapped(x), y)
            loss.backward()
            xm.optimizer_step(optimizer)
            return loss

        for x, y in pl.MpDeviceLoader(batches, torch_xla.device()):
            xm.add_step_closure(lambda loss: losses.append(loss.item()), args=(step(x, y),))
        xm.wait_device_ops()
        xm.save(model.state_dict(), "model.pt")
        dist.destroy_process_group()

    torch_xla.launch(main, args=(0.01,))
    optimizer, expected = torch.optim.Adam(host.parameters(), lr=0.01), []
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(host(x), y)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, rel=1e-5)
    saved = torch.load("model.pt")
    assert_close(saved, host.state_dict())
    assert saved._metadata == host.state_dict()._metadata
    assert wholeop.metrics().composites["gelu_backward"] == 4


def check_torch_distributed():
    dist.init_process_group("xla", init_method="xla://")
    x = torch.arange(1.0, 3, device="xla")
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (0, 1, "xla")
    dist.all_reduce(x)
    dist.broadcast(x, 0)
    dist.reduce(x, 0, group=dist.new_group([0]))
    dist.barrier()
    for collective in (
        lambda out: dist.all_gather([out], x),
        lambda out: dist.gather(x, [out]),
        lambda out: dist.scatter(out, [x]),
        lambda out: dist.reduce_scatter(out, [x]),
        lambda out: dist.all_gather_into_tensor(out, x),
        lambda out: dist.reduce_scatter_tensor(out, x, async_op=True).wait(),
        lambda out: dist.all_to_all([out], [x]),
        lambda out: dist.all_to_all_single(out, x),
    ):
        collective(out := torch.zeros_like(x))
        assert out.tolist() == [1, 2]
    objects = [None]
    dist.all_gather_object(objects, {"a": 1})
    assert objects == [{"a": 1}]
    with refused("each of 1 ranks"):
        dist.all_gather([x, x], x)
    with refused("need another rank"):
        dist.recv(x)
    dist.destroy_process_group()
    with refused("started as rank 0 of 1"):
        dist.init_process_group("xla", init_method="xla://", rank=0, world_size=2)


def check_collectives():
    x = torch.tensor([1.0, 2.0], device="xla")
    assert xm.all_reduce(xm.REDUCE_SUM, x, scale=0.5).tolist() == [0.5, 1]
    xm.all_gather(x).zero_()
    assert xm.reduce_scatter("max", x, 2.0, 0, 1).tolist() == [2, 4]
    xm.all_reduce("sum", [x], scale=3.0, groups=[[0]])
    assert x.tolist() == [3, 6]
    assert xm.rendezvous("tag", b"data") == [b"data"]
    assert_close(xm.mesh_reduce("tag", x, torch.stack), torch.tensor([[3.0, 6.0]]))
    with pytest.raises(ValueError, match="reduce_type"):
        xm.all_reduce("mean", x)
    assert xm.collective_permute(x, [[0, 0]]).tolist() == [3, 6]
    assert xm.collective_permute(x, []).tolist() == [0, 0]


def check_a_channel_keeps_its_messages_in_order():
    x = torch.tensor([1.0, 2.0], device="xla")
    for each in (x, x * 2, x[:1], x[:0]):
        assert xm.send(each, 7) is each
    assert [xm.recv(torch.empty_like(x), 7).tolist() for _ in range(2)] == [[1, 2], [2, 4]]
    with refused(r"has a float32\[1\], but the output is a float32\[2\]"):
        xm.recv(x, 7)
    assert xm.recv(x[:0], 7).tolist() == []
    with pytest.raises(RuntimeError, match="nothing was sent on channel 7"):
        xm.recv(x, 7)


def check_more_than_there_are_is_refused():
    x = torch.ones(2, device="xla")
    for attempt, reason in (
        (lambda: xmp.spawn(print, nprocs=0), "nprocs must be"),
        (lambda: xm.all_reduce("sum", x, groups=[[0, 1]]), "each of the 1 replicas"),
        (lambda: xm.reduce_scatter("sum", x, 1.0, 0, 2), "shard_count is 2"),
        (lambda: xm.collective_permute(x, [[0, 1]]), "two of the 1 replicas"),
        (lambda: xm.collective_permute(x, [[0, 0], [0, 0]]), "a source once"),
        (lambda: xs.Mesh(range(4), (2, 2)), "but there are 1"),
        (lambda: pl.ParallelLoader([], ["xla", "xla"]), "has one device"),
    ):
        with refused(reason):
            attempt()


def check_spmd():
    assert not xr.is_spmd()
    xr.use_spmd()
    assert xr.is_spmd()
    count = xr.global_runtime_device_count()
    mesh = xs.Mesh(range(count), (count, 1), ("data", "model"))
    assert mesh.shape() == {"data": 1, "model": 1}
    spec = xs.ShardingSpec(mesh, ("data", None))
    (x,) = pl.MpDeviceLoader([torch.eye(2)], "xla", input_sharding=spec)
    assert xs.mark_sharding(x, mesh, (("data", "model"), None)).tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ValueError, match="no axis 'batch'"):
        xs.mark_sharding(x, mesh, ("batch", None))
    with pytest.raises(ValueError, match="2 dimensions"):
        xs.mark_sharding(x, mesh, ("data",))


def check_loaders_keep_structure_and_end_steps():
    x = torch.ones(1)
    batch = Batch(Pair(x, [x, "text"]), collections.UserDict(mask=x))
    loader = pl.ParallelLoader([batch] * 3, ["xla"], batches_per_execution=2)
    events = []
    for index, moved in enumerate(each := loader.per_device_loader("xla")):
        assert xm.is_xla_tensor(moved.pair.x)
        assert moved.pair.x is moved.pair.y[0] is moved.extra["mask"]
        events.append(index)
        xm.add_step_closure(events.append, args=(f"closure {index}",))
    assert events == [0, 1, "closure 0", "closure 1", 2, "closure 2"]
    assert len(each) == 3
    assert batch.pair.x is batch.extra["mask"] is x


def check_steps_end_programs():
    x = torch.ones(2).to("xla")
    for region in (torch_xla.step(), torch_xla.compile(), xp.StepTrace("step", step_num=1)):
        before = wholeop.metrics().executions
        with region:
            x = x + 1
        assert wholeop.metrics().executions == before + 1
    x = x + 1
    xm.mark_step()
    assert wholeop.metrics().executions == before + 2


def check_random_state():
    torch_xla.manual_seed(7)
    assert xm.get_rng_state() == 7
    first = torch.rand(4, device="xla").tolist()
    with xm.fork_rng():
        second = torch.rand(4, device="xla").tolist()
    assert first != second == torch.rand(4, device="xla").tolist()
    xm.set_rng_state(7)
    assert torch.rand(4, device="xla").tolist() == first


def check_metrics():
    x = torch.ones(3, 7).to("xla")
    met.clear_all()
    assert met.metrics_report() == ""
    for _ in range(3):
        x = nn.functional.gelu(x)
        torch_xla.sync()
    counts = [met.counter_value(name) for name in ("MarkStep", "CachedCompile", "composite::gelu")]
    assert counts == [3, 2, 3]
    samples, nanoseconds, _ = met.metric_data("ExecuteTime")
    assert (samples, nanoseconds) == (3, pytest.approx(wholeop.metrics().execution_seconds * 1e9))
    assert re.search(r"ExecuteTime\n  TotalSamples: 3\n  Accumulator: .*us\n", met.metrics_report())
    with wholeop.options(strict=False), pytest.warns(UserWarning, match="histogram"):
        torch.histogram(x, 2)
    assert met.executed_fallback_ops() == ["aten::histogram"]
    assert "Counter: aten::histogram\n  Value: 1" in met.short_metrics_report()
    met.clear_counters()
    assert (met.counter_names(), met.counter_value("MarkStep")) == ([], None)
    assert "ExecuteTime" in met.metric_names()
    assert wholeop.metrics().composites["gelu"] == 3


def check_initialize_cache():
    with mock.patch.object(cache, "current", cache.current):
        xr.initialize_cache("unwritten", readonly=True)
        assert torch.ones(11, device="xla").cumsum(0).sum().item() == 66
        xr.initialize_cache("written")
        assert torch.ones(13, device="xla").cumsum(0).sum().item() == 91
    assert not list(Path().glob("unwritten/*"))
    assert list(Path().glob("written/*"))


def check_logging_and_memory():
    with mock.patch("time.perf_counter", side_effect=[0, 1, 3, 4]):
        tracker = xm.RateTracker(smooth_factor=0.25)
        tracker.add(10)
        assert tracker.rate() == 10
        tracker.add(4)
        assert (tracker.rate(), tracker.global_rate()) == (4, 3.5)
    assert printed(xm.master_print, "a", 1) == "a 1\n"
    line = printed(test_utils.print_training_update, "xla:0", 2, torch.tensor(0.5).to("xla"), 3, 4)
    assert line.startswith("| Training Device=xla:0/0 Step=2 Loss=0.50000 Rate=3.00 GlobalRate=4")
    assert xm.xla_device_hw("xla") == xr.device_type() == "CPU"
    assert xm.xla_device_kind() == xm.xla_device_kind("xla:0") == "cpu"
    gc.collect()  # Earlier cases leave tensors in cycles.
    before = xm.get_memory_info()["bytes_used"]
    block = torch.ones(1000, device="xla")
    assert xm.get_memory_info(block.device)["bytes_used"] == before + 4000


def check_a_trace_is_written():
    xp.start_trace("traces")
    xp.trace_me("my_scope")(torch.ones)(2, device="xla")
    xp.stop_trace()
    (file,) = Path("traces").iterdir()
    assert "my_scope" in [event["name"] for event in json.loads(file.read_text())["traceEvents"]]


def check_what_is_missing_names_an_alternative():
    for statement, kind, alternative in (
        ("import torch_xla.distributed.fsdp.wrap", ModuleNotFoundError, "torch.optim"),
        ("from torch_xla.experimental import scan", ImportError, "Python loop"),
        ("from torch_xla.debug.profiler import start_server", ImportError, "torch.profiler"),
        ("torch_xla.stablehlo.VariableType", AttributeError, "wholeop.export"),
        ("torch_xla._XLAC._xla_sync_multi", AttributeError, "wholeop.stablehlo"),
        ("xm.unheard_of", AttributeError, "docs/reference/torch-xla.md"),
    ):
        with pytest.raises(kind, match=f"stand-in for torch_xla has no .*{alternative}"):
            exec(statement)
    assert not hasattr(xm, "unheard_of")
    assert importlib.util.find_spec("torch_xla.tf_saved_model_integration") is None
    assert not torch_xla.experimental.is_eager_mode()  # A submodule needs no import of its own.
    for module in pkgutil.walk_packages(torch_xla.__path__, "torch_xla."):
        if "._" not in module.name:
            with pytest.raises(AttributeError, match="stand-in"):
                importlib.import_module(module.name).unheard_of  # noqa: B018


def check_libraries_do_not_take_it_for_the_real_package():
    import accelerate.utils
    import transformers.utils
    from lightning.fabric.accelerators import XLAAccelerator

    assert not transformers.utils.is_torch_xla_available()
    assert not accelerate.utils.is_torch_xla_available()
    assert not XLAAccelerator.is_available()


def check_the_pages_examples():
    text = (ROOT / "docs/reference/torch-xla.md").read_text()
    examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", text, re.DOTALL)
    assert len(examples) == text.count("```python") > 0
    variables = {}
    for code, expected in examples:
        assert printed(exec, code, variables) == expected
