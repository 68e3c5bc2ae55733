"""What tests share."""

import contextlib
import functools
import math
import os
import random
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import torch
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager

import wholeop
from wholeop import _native
from wholeop.engine import mlir

ROOT = Path(__file__).parent.parent
CUDA_PACKAGES = Path(sys.prefix) / "cuda"
DEVICE = "wholeop"
HAS_KERNELS = os.environ.get("WHOLEOP_PLATFORM", "cpu") == "cpu"
INF = float("inf")
NAN = float("nan")
_interpreting = ["until earned"]

stablehlo.register_stablehlo_passes()


def legalize(text):
    """Verifies an emitted module, and runs the upstream decompose pass on it."""
    module = mlir.parse(text)
    assert module.operation.verify()
    generic = module.operation.get_asm(print_generic_op_form=True)
    names = set(re.findall(r'"(\w+\.\w+)"\(', generic)) - {"sdy.mesh", "sdy.sharding_constraint"}
    assert {name.split(".")[0] for name in names} <= {"builtin", "func", "stablehlo"}
    assert "custom_call" not in generic
    pipeline = "builtin.module(func.func(stablehlo-legalize-composite-to-call))"
    PassManager.parse(pipeline, context=module.context).run(module.operation)
    assert "stablehlo.composite" not in str(module)


@functools.cache
def commit():
    """A seed that changes with each commit. Outside a clone, it is empty."""
    return subprocess.getoutput(f"git -C {shlex.quote(str(ROOT))} rev-parse HEAD 2>/dev/null")


def rotating(cases, salt):
    """A third of them, which the commit chooses. `make test-everything` takes all."""
    cases = list(cases)
    if os.environ.get("TESTS_EVERYTHING"):
        return cases
    return random.Random(commit() + salt).sample(cases, math.ceil(len(cases) / 3))


def composites(text):
    """The bare names of our composites in a module, in order."""
    return re.findall(r'stablehlo\.composite "composite\.(\w+)"', text)


def sample(*shape, dtype=torch.float32):
    """Normal values, or whole numbers from 0 to 9, or a fair coin. On the CPU."""
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64).to(dtype)
    return torch.randint(2 if dtype == torch.bool else 10, shape).to(dtype)


def outputs_and_gradients(function, inputs, device, differentiate=True):
    """Runs `function` on copies of the inputs, then backward with uneven cotangents."""
    leaves = [tensor.detach().to(device, copy=True) for tensor in inputs]
    for leaf in leaves:
        leaf.requires_grad_(differentiate and leaf.is_floating_point())
    outputs = function(*leaves)
    outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
    differentiable = [output for output in outputs if output.requires_grad]
    if differentiable:
        generator = torch.Generator().manual_seed(1)
        cotangents = [torch.randn(y.shape, generator=generator).to(y) for y in differentiable]
        torch.autograd.backward(differentiable, cotangents)
    wholeop.sync()
    gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return [tensor.detach().cpu() for tensor in outputs + gradients]


def assert_parity(function, *inputs, differentiate=True, **tolerances):
    """Values, dtypes and gradients are eager's, and nothing falls back to the CPU."""
    expected = outputs_and_gradients(function, inputs, "cpu", differentiate)
    with wholeop.options(strict=True):
        actual = outputs_and_gradients(function, inputs, DEVICE, differentiate)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    assert not wholeop.metrics().fallbacks


@contextlib.contextmanager
def interpreting(when):
    _interpreting.append(when)
    _native.set_interpreting(when)
    try:
        yield
    finally:
        _interpreting.pop()
        _native.set_interpreting(_interpreting[-1])


def interrupt_at(count):
    """A profile function that raises Ctrl-C at the count-th call or return, in any library."""

    def profile(*_):
        nonlocal count
        count -= 1
        if count == 0:
            signal.raise_signal(signal.SIGINT)

    return profile


def run_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, cwd=cwd, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=540)
        finally:
            if process.poll() is None:
                # A launcher's ranks would outlive it.
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
    return subprocess.CompletedProcess(command, process.returncode, output, errors)
