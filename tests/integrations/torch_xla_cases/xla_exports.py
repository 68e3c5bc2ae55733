"""Programs from torch.export: their marks, and torch_xla.stablehlo."""

import copy
import io
import re

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
from torch import nn
from torch.testing import assert_close
from torch_xla.experimental.mark_pattern_utils import StableHLOCompositeBuilder as Builder
from torch_xla.stablehlo import (
    StableHLOExportOptions,
    StableHLOGraphModule,
    exported_program_to_stablehlo,
)

import wholeop
from support import sample
from wholeop.engine import mlir


class Marked(nn.Module):
    """One mark is in another, and one is under no_grad. It marks an input that it does not use."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.outer = Builder("test.outer", {"eps": 1e-5, "axes": [0, 1], "kind": torch.half})

    def forward(self, x, y):
        with torch.no_grad():
            frozen = Builder("test.frozen")
            shift = frozen.mark_outputs(frozen.mark_inputs(y).cos())
        a, b, _ = self.outer.mark_inputs(x, y, shift)
        inner = Builder("test.inner", {"mode": 'a "word"'})
        c = inner.mark_outputs(self.linear(inner.mark_inputs(a)).tanh())
        first, second = self.outer.mark_outputs(c * b, c + 1)
        return first + shift, second


def results_and_gradients(model, device, *inputs):
    inputs = [x.to(device).requires_grad_() for x in copy.deepcopy(inputs)]
    first, second = model(*inputs)
    loss = (first * second).sum()
    return [first, second, *torch.autograd.grad(loss, [*inputs, *model.parameters()])]


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def check_marks_survive_torch_export():
    model, inputs = Marked(), (sample(3, 4), sample(3, 4))
    expected = results_and_gradients(model, "cpu", *inputs)
    plain, strict = (torch.export.export(model, inputs, strict=each) for each in (False, True))
    for program in (plain, strict, saved_and_loaded(strict.run_decompositions())):
        module = copy.deepcopy(program.module())
        found = results_and_gradients(module, "cpu", *inputs)
        # Decompositions drop no_grad, and so change the gradient of y.
        if program in (plain, strict):
            assert_close(found, expected)
        assert_close(found[:3], expected[:3])
        on_device = results_and_gradients(module.to("xla"), "xla", *inputs)
        text = xm.get_stablehlo(on_device)
        assert_close(on_device, found, check_device=False)
        names = set(re.findall(r'composite "test\.(\w+)"', text))
        assert names - {"frozen_backward"} == {
            *("frozen", "outer", "inner"),
            *("outer_backward", "inner_backward"),
        }
        assert (
            "{axes = dense<[0, 1]> : tensor<2xi64>, eps = 9.99999974E-6 : f32, kind = f16}" in text
        )
        assert r'{mode = "a \22word\22"}' in text
        assert re.search(r':2 = stablehlo.composite "test.outer" (%\w+, ){4}%\w+ {', text)
    assert len(torch.overrides._get_current_function_mode_stack()) == 1


class Counting(nn.Module):
    """Its graph names the CPU, holds a constant, and writes to a buffer and to its input."""

    def __init__(self):
        super().__init__()
        self.marked = Marked()
        self.register_buffer("calls", torch.zeros(()))
        self.constant = torch.tensor([1.0, 2.0, 3.0, 4.0])

    def forward(self, x, scale):
        self.calls += 1
        first, second = self.marked(x.mul_(scale), self.constant.expand(3, 4))
        return {"sum": first + torch.arange(4) + self.calls, "half": [second.to(torch.half)]}


def check_an_exported_program_becomes_stablehlo():
    model, x = Counting(), sample(3, 4)
    program = torch.export.export(copy.deepcopy(model), (sample(3, 4), 2))
    expected = model(x.clone(), 2)
    converted = exported_program_to_stablehlo(program)
    assert 'composite "test.outer"' in converted.get_stablehlo_text("forward")
    read = mlir.to_text(converted.get_stablehlo_bytecode(), generic=False, locations=False)
    assert 'composite "test.inner"' in read
    converted.save("converted")
    for each in (converted, converted, StableHLOGraphModule.load("converted")):
        found = each(x, 2)
        assert xm.is_xla_tensor(found["sum"])
        assert_close(found, expected, check_device=False)
    with pytest.raises(ValueError, match="must have the shape"):
        converted(sample(2, 4), 2)
    with pytest.raises(KeyError, match="only method"):
        converted.get_stablehlo_text("backward")
    with pytest.raises(TypeError, match=r"torch\.export\.export"):
        exported_program_to_stablehlo(model)
    with pytest.raises(NotImplementedError, match="no custom calls"):
        exported_program_to_stablehlo(
            program, StableHLOExportOptions(custom_ops_allowed_in_graph={"acme"})
        )


def check_a_model_on_the_device_is_saved():
    model, x = Marked(), sample(3, 4)
    expected = model(x, x + 1)
    inputs = x.to("xla"), x.to("xla") + 1
    torch_xla.save_torch_model_as_stablehlo(model.to("xla"), inputs, "saved")
    step = wholeop.load("saved")
    assert "test.outer" in [each["name"] for each in step.manifest["composites"]]
    assert_close(step(x, x + 1), expected)
