"""wholeop.register_kernel, with the example built out of the tree."""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import jax.ffi
import pytest
import torch

import wholeop
from support import DEVICE, ROOT, assert_parity, run_python, sample


@wholeop.composite("acme.softcap")
def softcap(x, cap=3.0):
    return cap * torch.tanh(x / cap)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a kernel") / "example"
    shutil.copytree(ROOT / "examples/cpp_kernel", folder, ignore=shutil.ignore_patterns("*.so"))
    # One more handler rides along, which saves a second build.
    with (folder / "softcap.cpp").open("a") as source:
        source.write(Path(__file__).with_name("attributes_kernel.cpp").read_text())
    subprocess.run(["make", f"PYTHON={sys.executable}"], cwd=folder, check=True)
    return folder / "libsoftcap.so"


def test_the_example_trains_and_passes_the_check(library):
    result = run_python("-m", "wholeop", "check", library.with_name("train.py"))
    assert result.returncode == 0, result.stdout + result.stderr
    lines = result.stdout.splitlines()
    assert float(lines[4].split()[1]) < float(lines[0].split()[1]) / 2
    assert lines[5] == "{'acme.softcap': 5, 'acme.softcap_backward': 5}"
    assert any(line.startswith("acme.softcap_backward (yours)") for line in lines)


@pytest.mark.parametrize("form", ["function", "capsule", "target"])
def test_each_form_of_target(library, form):
    target = ctypes.CDLL(str(library)).Softcap
    if form != "function":
        target = jax.ffi.pycapsule(target)
    if form == "target":
        jax.ffi.register_ffi_target("acme_softcap", target, platform="cpu")
        target = "acme_softcap"
    with wholeop.register_kernel("acme.softcap", target, platform="cpu", version=1):
        assert_parity(lambda x: softcap(x.T), sample(5, 3))
        assert "custom_call" in wholeop.stablehlo(softcap(sample(2).to(DEVICE)), stage="final")
    assert wholeop.metrics().kernels == {"acme.softcap": 1}


def test_how_attributes_arrive(library):
    echo = wholeop.composite("acme.echo")(lambda x, **_: x)
    given = {"flag": True, "count": -7, "dtype": torch.bfloat16, "nothing": None}
    lists = {"sizes": (2, 9), "rates": [0, -0.25], "names": ["a", "four"]}
    with wholeop.register_kernel("acme.echo", "Echo", library=library):
        result = echo(torch.zeros(6, dtype=torch.float64, device=DEVICE), **given, **lists)
        assert result.tolist() == [1, -7, 1, 9, -0.25, 4]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"platform": "cuda"}, "the kernel is for the platform cuda, not cpu"),
        ({"version": 2}, "the kernel is for version 2, not 1"),
        ({"accepts": lambda s: s.attributes["cap"] > 5}, "the kernel's predicate declined it"),
    ],
)
def test_one_that_does_not_fit_leaves_the_decomposition(library, settings, reason):
    with wholeop.register_kernel("acme.softcap", "Softcap", library=library, **settings):
        assert_parity(softcap, sample(4))
    assert wholeop.metrics().declined["acme.softcap"] == reason
    assert not wholeop.metrics().kernels


@pytest.mark.parametrize(
    ("dtype", "cap", "message"),
    [(torch.float32, -1.0, "cap must be positive"), (torch.float64, 1.0, "Wrong buffer dtype")],
)
def test_a_handler_that_fails(library, dtype, cap, message):
    with wholeop.register_kernel("acme.softcap", "Softcap", library=library):
        y = softcap(torch.ones(2, dtype=dtype, device=DEVICE), cap)
        with pytest.raises(RuntimeError, match=message):
            y.cpu()


def test_bad_targets(library, tmp_path):
    with pytest.raises(OSError, match="cannot load"):
        wholeop.register_kernel("acme.softcap", "Softcap", library=tmp_path / "missing.so")
    with pytest.raises(ValueError, match="exports no symbol 'Missing'"):
        wholeop.register_kernel("acme.softcap", "Missing", library=library)
    with pytest.raises(TypeError, match=r"use @wholeop\.kernel"):
        wholeop.register_kernel("acme.softcap", lambda x: x)
    with wholeop.register_kernel("acme.softcap", "acme_missing"):
        y = softcap(torch.zeros(2, device=DEVICE))
        with pytest.raises(RuntimeError, match="No FFI handler registered for acme_missing"):
            y.cpu()
    assert y.tolist() == [0, 0]
