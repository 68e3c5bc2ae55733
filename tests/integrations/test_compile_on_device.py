"""torch.compile makes the same programs of tensors on the device and on the CPU."""

import copy
import functools

import pytest
import torch
import transformers
from compiling import compiled, train, unchanged
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import wholeop
from support import DEVICE
from wholeop._composites import regions

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.compiled
@pytest.mark.parametrize(("device", "backend"), [("cpu", "wholeop"), (DEVICE, "inductor")])
def test_llama_is_one_program_with_the_composites_of_the_device(device, backend):
    original, ids = llama(), torch.randint(50, (2, 8))

    def run(device, wrap):
        model, batch = copy.deepcopy(original).to(device), ids.to(device)
        loss_of = wrap(lambda batch: model(batch, labels=batch, use_cache=False).loss)
        return train(model, lambda: loss_of(batch), steps=2)

    expected = run("cpu", unchanged)
    with wholeop.options(strict=True):
        actual = run(device, lambda f: torch.compile(f, backend=backend, fullgraph=True))
    assert_close(actual, expected)
    metrics = wholeop.metrics()
    idioms = {"rms_norm", "rope", "swiglu", "scaled_dot_product_attention"}
    wanted = idioms | {f"{name}_backward" for name in idioms} | {"linear_cross_entropy"}
    assert wanted <= set(metrics.kernels)
    assert (metrics.compiles, metrics.executions) == (0, 1)


def test_symbolic_sizes_on_the_device():
    def function(x, labels):
        y = F.scaled_dot_product_attention(x, x, x, x[0, 0] @ x[0, 0].T)
        return F.cross_entropy((y * y.sigmoid() * x).flatten(0, 2), labels)

    x, labels = torch.randn(2, 3, 5, 4), torch.randint(4, (30,))
    loss = torch.compile(function, dynamic=True, fullgraph=True)(x.to(DEVICE), labels.to(DEVICE))
    assert_close(loss.cpu(), function(x, labels))
    assert {"scaled_dot_product_attention", "swiglu"} <= set(wholeop.metrics().composites)


@pytest.mark.compiled
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_a_whole_step_with_its_optimizer(device):
    def run(device, wrap):
        torch.manual_seed(0)
        layer, x = nn.Linear(3, 2, bias=False).to(device), torch.randn(4, 3)
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1)

        @wrap
        def step(x):
            loss = layer(x.to(device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return [step(x) for _ in range(3)], layer.weight.cpu()

    expected = run("cpu", unchanged)
    with wholeop.options(strict=True):
        assert_close(run(device, compiled), expected, rtol=1e-5, atol=1e-5)
    if device == DEVICE:
        # One program fills the optimizer's state.
        assert (wholeop.metrics().kernels["adamw"], wholeop.metrics().executions) == (3, 4)


@wholeop.composite("compiled.gate")
def gate(x, others, scale=0.5):
    return {"gated": x * others[0].sigmoid() * scale, "largest": x.amax()}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.unused = nn.Linear(4, 4), nn.Parameter(torch.ones(1))

    def forward(self, x):
        y = self.linear(x)
        self.penalty = y.square().mean()
        return gate(y, [x], scale=2.0)["gated"]


@pytest.mark.parametrize(("device", "backend"), [("cpu", "wholeop"), (DEVICE, "inductor")])
def test_users_composites_are_those_of_the_device(device, backend, monkeypatch):
    original, x = wholeop.mark(nn.Sequential(Block()), {Block: "compiled.block"}), torch.randn(2, 4)
    recorded = []

    def record(name, version, run, operands, attributes, record=regions.call):
        recorded.append((name, version, [key for key, _ in operands], attributes))
        return record(name, version, run, operands, attributes)

    monkeypatch.setattr(regions, "call", record)

    def run(device, wrap):
        model = copy.deepcopy(original).to(device)
        forward = wrap(lambda x: gate(model(x), [x])["gated"] + model[0].penalty)
        return train(model, lambda: forward(x.to(device)).sum(), steps=1)

    expected = run("cpu", unchanged)
    assert_close(run(device, lambda f: torch.compile(f, backend=backend, fullgraph=True)), expected)
    assert recorded == [
        ("compiled.block", 1, ["x", "unused", "linear.weight", "linear.bias"], {}),
        ("compiled.gate", 1, ["x", "others.0"], {"scale": 2.0}),
        ("compiled.gate", 1, ["x", "others.0"], {"scale": 0.5}),
    ]
    wanted = {"compiled.block", "compiled.block_backward", "compiled.gate_backward"}
    assert wanted <= set(wholeop.metrics().composites)
    assert not wholeop.metrics().fallbacks


def doubling(forward):
    @functools.wraps(forward)
    def with_factor(self, given, factor=2.0):
        return forward(self, given * factor)

    return with_factor


class Decorated(nn.Module):
    @doubling
    def forward(self, x):
        return x.sin()


def test_a_marked_forward_keeps_the_arguments_of_its_decorator(programs):
    model, x = wholeop.mark(Decorated(), {Decorated: "compiled.decorated"}), torch.randn(3)
    forward = torch.compile(lambda x: model(x, factor=3.0), backend="wholeop", fullgraph=True)
    assert_close(forward(x), (3 * x).sin())
    (line,) = [line for line in programs[-1].splitlines() if '"compiled.decorated"' in line]
    assert "factor = 3.0" in line


def test_inductor_still_gets_cpu_graphs_and_no_trace_of_wholeop(monkeypatch):
    from torch._inductor import compile_fx

    graphs = []
    monkeypatch.setattr(compile_fx, "compile_fx", lambda g, *_, **__: graphs.append(g) or g.forward)

    @torch.compile(fullgraph=True)
    def function(x):
        with torch.autocast("cpu"):
            return gate(x, [x])["gated"]

    x = torch.randn(3)
    assert_close(function(x), x * x.sigmoid() / 2)
    (graph,) = graphs
    assert "composite" not in graph.code
    assert wholeop.metrics().executions == 0
