"""StableHLOCompositeBuilder, and the text of programs."""

import copy
import math
import re

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch import nn
from torch.testing import assert_close
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder as Builder
from torch_xla.utils.checkpoint import checkpoint

import wholeop
from support import assert_parity, legalize, sample
from wholeop.engine import mlir


def ran():
    return {name for name in wholeop.metrics().composites if name.startswith("test.")}


def operand_count(text, name):
    return re.search(rf'composite "{name}" ([^{{]*)', text)[1].count("%")


def check_name_attributes_and_gradients():
    def attention(q, k, v):
        builder = Builder("test.sdpa", {"scale": 0.25, "mode": "full", "heads": [2]})
        q, k, v = builder.mark_inputs(q, k, v)
        scores = (q @ k.mT * 0.25).softmax(-1)
        return builder.mark_outputs(scores @ v, scores)

    inputs = [sample(2, 3, 4) for _ in range(3)]
    text = xm.get_stablehlo(attention(*(each.to("xla") for each in inputs)))
    legalize(text)
    assert text.count('stablehlo.composite "test.sdpa"') == 1
    assert '{heads = dense<2> : tensor<1xi64>, mode = "full", scale = 2.500000e-01 : f32}' in text
    assert operand_count(text, "test.sdpa") == 3
    assert "dot_general" not in text.split("func.func")[1]
    assert_parity(attention, *inputs)
    assert ran() == {"test.sdpa", "test.sdpa_backward"}


def check_kernels_get_the_attributes_as_they_were_written():
    attr = {
        "eps": 1e-5,
        "count": 3,
        "limit": -math.inf,
        "same": [0.1, 0.1],
        "flags": [True, False],
        "long": [i / 10 for i in range(120)],
        "sizes": list(range(-60, 60)),
        "mask": [i % 3 == 0 for i in range(120)],
        "mixed": [1, 0.3],
        "inner": {"rate": 0.7, "none": []},
    }

    def marked(x):
        builder = Builder("test.typed", attr)
        return builder.mark_outputs(builder.mark_inputs(x) * 2)

    x, seen = torch.ones(2, device="xla"), []
    text = xm.get_stablehlo([marked(x)])
    for each in ("count = 3 : i64", "dense<[true, false]> : tensor<2xi1>", ": tensor<120xf32>"):
        assert each in text
    assert "f64" not in text

    wholeop.export(marked, x, "typed")
    with wholeop.kernel("test.typed")(lambda x, **given: seen.append(given) or x * 2):
        assert marked(x).tolist() == wholeop.load("typed")(x).tolist() == [2, 2]
    assert seen[0] == seen[-1] == attr
    with wholeop.register_kernel("test.typed", "acme_handler"):
        call = wholeop.stablehlo(marked(x), stage="final")
    assert "eps = 1.000000e-05 : f64" in call
    assert "same = array<f64: 1.000000e-01, 1.000000e-01>" in call
    assert "sizes = array<i64: -60, -59" in call


class Block(nn.Module):
    """It marks no parameter, uses one twice, nests, and keeps its builder."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.outer = Builder("test.outer")

    def forward(self, x):
        y = self.outer.mark_inputs(x)
        with torch.no_grad():
            shift = self.linear.bias * 2
        y = self.linear(self.linear(y).tanh()) + shift
        inner = Builder("test.inner")
        y = inner.mark_outputs(self.norm(inner.mark_inputs(y)) * x)
        return self.outer.mark_outputs(y + self.linear.weight.T[0])


def check_unmarked_tensors_become_operands_with_gradients():
    host, x = Block(), sample(3, 4)
    model = copy.deepcopy(host).to("xla")

    def gradients(call, model, x):
        x = x.detach().requires_grad_()
        loss = call(model, x).square().sum()
        return [each.cpu() for each in torch.autograd.grad(loss, [x, *model.parameters()])]

    expected = gradients(Block.__call__, host, x)
    assert_close(gradients(Block.__call__, model, x.to("xla")), expected)
    assert {"test.outer", "test.outer_backward", "test.inner"} <= ran()

    wholeop.reset_metrics()
    compiled = torch.compile(Block.__call__, backend="openxla", fullgraph=True)
    assert_close(gradients(compiled, model, x.to("xla")), expected)
    assert {"test.outer", "test.outer_backward", "test.inner"} <= ran()

    def checkpointed(model, x):
        return checkpoint(model, x, use_reentrant=False)

    assert_close(gradients(checkpointed, model, x.to("xla")), expected)


def check_dropout_draws_the_same_mask_as_unmarked():
    weight = torch.ones(64, device="xla", requires_grad=True)
    x = torch.ones(64, device="xla", requires_grad=True)
    torch.manual_seed(1)
    expected = nn.functional.dropout(nn.functional.dropout(x) * weight)
    torch.manual_seed(1)
    builder = Builder("test.dropout")
    first = nn.functional.dropout(builder.mark_inputs(x))
    y = builder.mark_outputs(nn.functional.dropout(first * weight))
    y.sum().backward()
    assert y.tolist() == expected.tolist() == x.grad.tolist() == weight.grad.tolist()
    assert set(y.tolist()) == {0, 4}


def check_a_tensor_from_between_the_marks_keeps_its_gradient():
    def leaking(x, weight):
        builder = Builder("test.leak")
        inside = builder.mark_inputs(x).exp() * weight
        return builder.mark_outputs(inside.sin()) + inside

    assert_parity(leaking, sample(3), sample(3))


def check_marked_inputs_are_copies():
    cache = torch.zeros(3, device="xla")
    builder = Builder("test.update")
    marked = builder.mark_inputs(cache)
    index = builder.mark_inputs(torch.tensor([1], device="xla"))
    updated = builder.mark_outputs(marked.index_fill_(0, index, 7))
    assert operand_count(xm.get_stablehlo([updated]), "test.update") == 2
    assert (updated.tolist(), cache.tolist()) == ([0, 7, 0], [0, 0, 0])


def check_what_a_composite_cannot_hold_stays_right_and_warns():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient * weight, 3 * gradient * x

    def syncing(x, weight):
        torch_xla.sync()
        return x * weight

    for body, reason in (
        (Scale.apply, "unmarked tensor"),
        (lambda x, weight: x * weight * x.max().item(), "reads"),
        (syncing, "sync"),
    ):

        def marked(x, weight, body=body):
            builder = Builder("test.small")
            return builder.mark_outputs(body(builder.mark_inputs(x), weight))

        with pytest.warns(UserWarning, match=f"not made a composite.*{reason}"):
            assert_parity(marked, sample(3), sample(3))
    assert not ran()


def check_outputs_that_are_never_marked():
    x = torch.ones(2, device="xla", requires_grad=True)
    y = Builder("test.unfinished").mark_inputs(x) * 3
    with pytest.warns(UserWarning, match="before mark_outputs"):
        y.sum().backward()
    assert x.grad.tolist() == [3, 3]


def check_refusals():
    x = torch.ones(2, 2, device="xla")
    with pytest.raises(ValueError, match="namespace"):
        Builder("gelu").mark_inputs(x)
    with pytest.raises(ValueError, match="only tensors"):
        Builder("test.bad").mark_inputs(x, 1)
    for attr in ({"a": object()}, {"a": x}, [1], {1: 2}):
        with pytest.raises(ValueError, match="attr"):
            Builder("test.bad", attr).mark_inputs(x)
    norm, builder = nn.BatchNorm1d(2).to("xla"), Builder("test.bad")
    y = norm(builder.mark_inputs(x))
    with pytest.raises(RuntimeError, match="Move that update after mark_outputs"):
        builder.mark_outputs(y)
    assert (x + 1).sum().item() == 8


def check_get_stablehlo_runs_nothing():
    x = torch.ones(2).to("xla")
    torch_xla.sync()
    executions = wholeop.metrics().executions
    sine, cosine = x.sin(), x.cos()
    assert "cosine" not in xm.get_stablehlo([sine])
    assert re.findall(r"stablehlo\.(\w*sine)", xm.get_stablehlo()) == ["sine", "cosine"]
    read = mlir.to_text(xm.get_stablehlo_bytecode([cosine]), generic=False, locations=False)
    assert "stablehlo.cosine" in read
    assert wholeop.metrics().executions == executions
    torch_xla.sync()
    assert "sine" not in xm.get_stablehlo()


def check_an_optimization_barrier_keeps_values_and_gradients():
    def held(x, y):
        a, b = x.exp(), (y * 2).mT
        others = [a[0], b.sum().expand(3), a > 1, torch.view_as_complex(x[:, :2] * 1).conj()]
        if xm.is_xla_tensor(x):
            xm.optimization_barrier_([a, b, *others, a[:0]])
        return a @ b, *(each.clone() for each in others)

    x = torch.ones(2, 3, device="xla")
    assert re.search(r":6 = stablehlo.optimization_barrier", xm.get_stablehlo(held(x, x)))
    assert_parity(held, sample(2, 3), sample(2, 3))
    with pytest.raises(ValueError, match="expected an xla device"):
        xm.optimization_barrier_([torch.ones(1)])


def check_a_backward_barrier():
    host, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), sample(3, 4)
    model = copy.deepcopy(host).to("xla")
    xs.apply_backward_optimization_barrier(model[1])
    for _ in range(2):
        host(x).square().sum().backward()
        model(x.to("xla")).square().sum().backward()
        assert "optimization_barrier" in xm.get_stablehlo([model[0].weight.grad])
        for ours, theirs in zip(model.parameters(), host.parameters(), strict=True):
            assert_close(ours.grad.cpu(), theirs.grad)
