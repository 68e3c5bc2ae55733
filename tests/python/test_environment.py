"""Settings that are read on import. Each test starts a process."""

import json
import os
from pathlib import Path

import pytest

from support import run_python
from wholeop._build_info import TORCH_VERSION

REPORT = """
import json, torch, wholeop
x = torch.ones(2, 3, device="wholeop")
torch.layer_norm(torch.nn.functional.gelu(x).softmax(1), (3,)).cpu()
metrics = wholeop.metrics()
torch.library.define("host_only::copy", "(Tensor x) -> Tensor")
torch.library.impl("host_only::copy", "cpu", torch.clone)
try:
    torch.ops.host_only.copy(x)
    strict = False
except RuntimeError:
    strict = True
print(json.dumps([sorted(metrics.composites), sorted(metrics.kernels), strict]))
"""
ALL = ["gelu", "layer_norm", "softmax"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"XLA_COMPOSITE_OP_LIST": "", "WHOLEOP_KEEP_FREED_MEMORY": "0"}, [ALL, ALL, False]),
        ({"XLA_COMPOSITE_OP": "0", "XLA_COMPOSITE_OP_LIST": "gelu"}, [[], [], False]),
        (
            {"XLA_COMPOSITE_OP": "1", "XLA_COMPOSITE_OP_LIST": "gelu", "WHOLEOP_STRICT": "1"},
            [["gelu"], ["gelu"], True],
        ),
        (
            {"XLA_COMPOSITE_DECOMPOSE": "*_norm", "XLA_COMPOSITE_KERNELS": "-gelu"},
            [["gelu", "softmax"], ["softmax"], False],
        ),
        ({"XLA_COMPOSITE_DECOMPOSE": "1"}, [[], [], False]),
        ({"XLA_COMPOSITE_KERNELS": "0"}, [ALL, [], False]),
    ],
    ids=str,
)
def test_switches(environment, expected):
    result = run_python("-c", REPORT, **environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == expected


def test_a_block_overrides_the_environment():
    script = """
import torch, wholeop
y = torch.ones(2, device="wholeop").relu()
with wholeop.options(composites=True):
    print("composite.relu" in wholeop.stablehlo(y), wholeop._native.active_variant())
"""
    result = run_python("-c", script, XLA_COMPOSITE_OP="0", WHOLEOP_KERNEL_VARIANT="portable")
    assert result.stdout.split() == ["True", "portable"], result.stderr


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("XLA_COMPOSITE_OP", "gelu", "must be 0 or 1, not 'gelu'"),
        ("XLA_COMPOSITE_OP_LIST", "sofmax", "Did you mean 'softmax'"),
        ("XLA_COMPOSITE_DECOMPOSE", "2", "no composite is named '2'"),
        ("XLA_COMPOSITE_KERNELS", "gelu;silu", "no composite is named"),
        ("WHOLEOP_STRICT", "maybe", "must be 0 or 1"),
        ("WHOLEOP_KERNEL_VARIANT", "mmx", "portable"),
        ("WHOLEOP_PLATFORM", "abacus", "cannot start 'abacus'"),
    ],
)
def test_bad_values(variable, value, message):
    script = "import torch, wholeop; torch.ones(1).to('wholeop')"
    last_line = run_python("-c", script, **{variable: value}).stderr.splitlines()[-1]
    assert last_line.startswith(f"ValueError: {variable}")
    assert message in last_line


def test_another_torch_is_refused_before_the_extension_loads():
    script = """
import sys, torch
torch.__version__ = "2.1.0+cpu"
try:
    import wholeop
except ImportError as error:
    print(error, "wholeop._native" in sys.modules)
"""
    output = run_python("-c", script).stdout
    assert f"built against torch {TORCH_VERSION}, but torch 2.1.0+cpu is installed" in output
    assert output.split()[-1] == "False"


def test_jax_starts_late_and_keeps_the_users_settings():
    script = """
import importlib.util, sys, torch, wholeop
weight = torch.ones(1, requires_grad=True)
weight.sum().backward()
torch.optim.SGD([weight]).step()
assert "jax" not in sys.modules
assert importlib.util.find_spec("torch_xla") is None
assert (torch.tensor([2**40]).to("wholeop") + 1).item() == 2**40 + 1
import jax.numpy
assert jax.numpy.arange(2).dtype == "int32"
"""
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


# Prints the KiB that a GiB of zeros makes resident.
UNTOUCHED_ZEROS = """
import re, numpy, torch, wholeop
resident = lambda: int(re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[0])
torch.ones(2**20).to("wholeop").sin().cpu()
before = resident()
zeros = numpy.zeros(2**27)
print(resident() - before)
"""

HUGE_HEAP = """
import re, torch, wholeop
torch.ones(2**24).to("wholeop").sin().cpu()
maps = open("/proc/self/smaps").read()
heaps = re.findall(r"\\[heap\\]\\nSize: *(\\d+).*?VmFlags:([^\\n]*)", maps, re.S)
print(any(int(kib) > 2**15 and " hg" in flags for kib, flags in heaps))
"""


@pytest.mark.parametrize("variable", [None, "WHOLEOP_HUGE_PAGES", "WHOLEOP_KEEP_FREED_MEMORY"])
def test_huge_pages_can_be_turned_off(variable):
    is_offered = Path("/sys/kernel/mm/transparent_hugepage").exists()
    has_glibcs_heap = "libasan" not in os.environ.get("LD_PRELOAD", "")
    result = run_python("-c", HUGE_HEAP, **({variable: "0"} if variable else {}))
    expected = is_offered and has_glibcs_heap and variable is None
    assert result.stdout.strip() == str(expected), result.stderr


# Prints the sixteenths of a MiB that malloc gives to a tensor of just over 1 MiB, and those that
# the profiler sees.
LARGE_TENSOR = """
import ctypes, torch, wholeop
class Usage(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]
usage = ctypes.CDLL(None).mallinfo2
usage.restype = Usage
taken = lambda: usage().counts[4] + usage().counts[7]  # Mapped, and in the heap.
torch.ones(1).to("wholeop").sin().cpu()
before = taken()
batch = torch.empty(2**18 + 1)
print(round((taken() - before) / 2**16))
with torch.profiler.profile(profile_memory=True) as profile:
    other = torch.empty(2**18 + 1)
print(round(max(event.cpu_memory_usage for event in profile.events()) / 2**16))
"""


@pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="needs glibc's heap")
@pytest.mark.parametrize(("keeps", "sixteenths"), [("1", "18"), ("0", "16")])
def test_large_cpu_tensors_are_rounded_up_with_the_malloc_settings(keeps, sixteenths):
    result = run_python("-c", LARGE_TENSOR, WHOLEOP_KEEP_FREED_MEMORY=keeps)
    assert result.stdout.split() == [sixteenths, "16"], result.stderr


def test_untouched_zeros_take_no_memory():
    result = run_python("-c", UNTOUCHED_ZEROS)
    assert int(result.stdout) < 2**17, result.stderr
