"""The literal "xla", wherever PyTorch takes a device."""

import copy
import io
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_xla
from torch import nn
from torch.testing import assert_close
from torch_xla import amp
from torch_xla.amp import syncfree

import wholeop

OURS = torch.device("wholeop", 0)


def check_each_spelling():
    assert torch.device("xla") == torch.device("wholeop")
    assert torch.device("xla", 0) == torch.device(type="xla", index=0) == OURS
    assert torch.device("xla:0") == torch_xla.device() == torch_xla.device(0) == OURS
    assert torch_xla.devices() == torch.xla.devices() == [OURS]
    x = torch.arange(3.0)
    early = sys._getframe(1).f_globals["EARLY"]
    assert early.type == "xla"
    for name in ("xla", "xla:0", torch.device("xla"), early):
        for made in (
            x.to(name),
            x.to(name, torch.float64),
            x.to(device=name),
            torch.arange(3.0, device=name),
            torch.tensor([0, 1, 2], device=name),
            torch.as_tensor(x, device=name),
            x.new_tensor([0, 1, 2], device=name),
            torch.ops.aten._to_copy(x, device=name),
        ):
            assert (made.device, made.tolist()) == (OURS, [0, 1, 2])
            assert made.to(name) is made
        assert nn.Linear(2, 2).to(name).weight.device == OURS
        assert nn.Linear(2, 2, device=name).bias.device == OURS
        assert nn.Linear(2, 2, device="meta").to_empty(device=name).bias.device == OURS


def check_other_devices_are_left_alone():
    assert torch.ones(1).to("meta").is_meta
    assert torch.ones(1, device=None).is_cpu
    assert torch.device("cuda:1").index == 1
    assert torch.Generator().device.type == "cpu"
    for misspelt in ("xlab", "xla:", "xla:x"):
        with pytest.raises(RuntimeError):
            torch.ones(1, device=misspelt)


def check_a_second_device_is_refused():
    for attempt in (
        lambda: torch.device("xla", 1),
        lambda: torch.ones(1).to("xla:1"),
        lambda: torch_xla.device(1),
    ):
        with pytest.raises(IndexError, match="no device xla:1"):
            attempt()


def check_default_device():
    with torch.device("xla"):
        assert torch.ones(1).device == OURS
    torch.set_default_device("xla")
    try:
        assert nn.Linear(2, 2).weight.device == torch.get_default_device() == OURS
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu
    assert torch.ones(1, device="xla").device == OURS


def check_map_location():
    file = io.BytesIO()
    torch.save(torch.arange(3), file)
    for location in ("xla", "xla:0", torch.device("xla"), {"cpu": "xla"}):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=location)
        assert (loaded.device, loaded.tolist()) == (OURS, [0, 1, 2])


def check_generators():
    first, second = torch.Generator("xla"), torch.Generator(device="xla:0")
    draws = [torch.rand(4, device="xla", generator=g.manual_seed(3)) for g in (first, second)]
    assert torch.equal(*draws)
    assert isinstance(first, torch.Generator)
    assert isinstance(torch.default_generator, torch.Generator | None)
    assert not isinstance(3, torch.Generator)
    host = torch.Generator().manual_seed(5)
    assert pickle.loads(pickle.dumps(host)).initial_seed() == 5


def check_threads_and_backward_hooks():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: torch.ones(1, device="xla").device).result() == OURS
    x = torch.ones(2, device="xla", requires_grad=True)
    y = x * 2
    y.register_hook(lambda gradient: gradient + torch.ones(2).to("xla"))
    assert torch.autograd.grad(y.sum(), x, retain_graph=True)[0].tolist() == [4, 4]
    y.sum().backward()
    assert x.grad.tolist() == [4, 4]


def check_autocast():
    x = torch.ones(2, 2, device="xla")
    for region in (
        torch.autocast("xla"),
        torch.autocast(device_type="xla", dtype=torch.bfloat16),
        amp.autocast(torch_xla.device()),
        amp.autocast("xla"),
    ):
        with region:
            assert (x @ x).dtype == torch.get_autocast_dtype("xla") == torch.bfloat16
            assert torch.is_autocast_enabled("xla")
            with torch.autocast("xla", enabled=False):
                assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.float32
        assert not torch.is_autocast_enabled("xla")

    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="xla", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.autocast("xla"):
        assert InFloat32.apply(x.bfloat16()).dtype == torch.float32


def scaled_steps(device, scaler, kind):
    """The second of three overflows."""
    weight = torch.ones(2, device=device, requires_grad=True)
    optimizer = kind([weight], lr=0.1, weight_decay=0.5)
    for factor in (1.0, float("inf"), 2.0):
        optimizer.zero_grad()
        scaler.scale((weight * torch.tensor(factor).to(device)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    return weight.detach().cpu(), scaler.get_scale()


def check_scalers_and_syncfree():
    expected = scaled_steps("cpu", torch.amp.GradScaler("cpu"), torch.optim.SGD)
    assert_close(scaled_steps("xla", torch.amp.GradScaler("xla"), torch.optim.SGD), expected)
    assert_close(scaled_steps("xla", amp.GradScaler(), syncfree.SGD), expected)
    zeroed, _ = scaled_steps("xla", amp.GradScaler(use_zero_grad=True), torch.optim.SGD)
    assert_close(zeroed, torch.full((2,), 0.85 * 0.95 * 0.95 - 0.2))

    weight = torch.ones(2, device="xla", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = syncfree.AdamW([weight], lr=0.5, weight_decay=0)
    optimizer.step(found_inf=torch.tensor(1.0, device="xla"))
    assert weight.tolist() == [1, 1]
    optimizer.step(found_inf=torch.tensor(0.0, device="xla"))
    assert weight.tolist() == pytest.approx([0.5, 0.5], abs=1e-5)
    assert wholeop.metrics().composites["adamw"] == 1


def check_openxla_compiles_code_that_names_the_device():
    host = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    model = copy.deepcopy(host).to("xla")

    def loss(model, x, name):
        shift = torch.ones(4, device=name) + torch.arange(4.0, device=torch.device(name))
        with torch.autocast(name):
            square = x.to(name) @ x.to(name)
        return (model(x.to(name) + shift) * square).sum(), square.dtype

    x = torch.randint(3, (4, 4)).float()
    expected, _ = loss(host, x, "cpu")
    actual, dtype = torch.compile(loss, backend="openxla", fullgraph=True)(model, x, "xla")
    expected.backward()
    actual.backward()
    assert (actual.device, dtype) == (OURS, torch.bfloat16)
    assert_close(actual.cpu(), expected)
    assert_close(model[0].weight.grad.cpu(), host[0].weight.grad)
    assert wholeop.metrics().composites["gelu_backward"] == 1


def check_a_graph_break():
    def broken(x):
        y = x.to("xla") + 1
        torch._dynamo.graph_break()
        return y * torch.full((2,), y.sum().item(), device="xla")

    assert torch.compile(broken, backend="openxla")(torch.ones(2)).tolist() == [8, 8]
