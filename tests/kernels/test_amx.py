"""Runs the AMX code, under AddressSanitizer, on a model of its instructions and on the CPU."""

import os
import subprocess

import pytest
import torch

from support import ROOT
from wholeop import _native

MODEL = ROOT / "tests/kernels/amx_model"
MATRIX = ROOT / "src/targets/cpu/kernels/matrix"


@pytest.mark.skipif("avx512" not in _native.available_variants(), reason="packing needs AVX-512")
@pytest.mark.parametrize("is_modelled", [True, False])
def test_amx_products_are_exact(is_modelled, tmp_path):
    sources = [
        MODEL / "products.cpp",
        *(MATRIX / f"{name}.cpp" for name in ("amx", "pack", "product", "schedule", "tiles")),
    ]
    flags = ["-std=c++20", "-fsanitize=address", "-DWHOLEOP_AVX512", "-march=skylake-avx512"]
    program = tmp_path / "products"
    compiler = os.environ.get("CXX", "g++")
    if is_modelled:
        flags.append(f"-I{MODEL}")
    subprocess.run([compiler, *flags, f"-I{ROOT / 'src'}", *sources, "-o", program], check=True)

    def run(**environment):
        return subprocess.run(
            [program],
            env={"ASAN_OPTIONS": "detect_leaks=0", **environment},
            check=True,
            capture_output=True,
            text=True,
        ).stdout

    # A failed trial product turns AMX off in silence, so PyTorch is asked whether it can be had.
    has_amx = is_modelled or torch.cpu._init_amx()
    assert run() == ("AMX: 0 wrong\n" if has_amx else "no AMX: 0 wrong\n")
    assert run(WHOLEOP_AMX="0") == "no AMX: 0 wrong\n"
