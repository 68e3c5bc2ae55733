"""Disassembles the installed binaries, so it covers variants that this CPU cannot run too."""

import platform
import re
import subprocess
from pathlib import Path

import pytest

from wholeop import _native

EXTENSION = Path(_native.__file__)
MACHINE = platform.machine()
VARIANTS = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"]}.get(MACHINE, [])

# Each instruction is a line "address:<tab>bytes<tab>mnemonic operands". In 64-bit mode the first
# byte after any address-size or segment prefix is 62 for EVEX, which is AVX-512, and c4 or c5 for
# VEX, which is AVX, FMA, BMI and the AVX-512 mask instructions.
FIRST_BYTE = r"^ *[0-9a-f]+:\t(?:(?:26|2e|36|3e|64|65|67) )*"
AVX512 = rf"{FIRST_BYTE}62 .*|^.*%k[0-7].*"
VEX = rf"{FIRST_BYTE}c[45] .*"
SVE = r"^.*\bz\d+\.[bhsdq]\b.*"


def library(variant):
    return EXTENSION.with_name(f"libwholeop_kernels_{variant}.so")


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def instructions(binary, pattern):
    width = ["--insn-width=15"] if MACHINE == "x86_64" else []
    listing = output_of("objdump", "--disassemble", *width, binary)
    return re.findall(pattern, listing, re.MULTILINE)


@pytest.mark.skipif(MACHINE != "x86_64", reason="x86-64 encodings")
def test_x86_extensions_stay_in_their_libraries():
    assert instructions(library("avx512"), AVX512)
    assert instructions(library("avx2"), VEX)
    assert instructions(library("avx2"), AVX512) == []
    assert instructions(EXTENSION, f"{AVX512}|{VEX}") == []


@pytest.mark.skipif(MACHINE != "aarch64", reason="AArch64 encodings")
def test_arm_binaries_need_only_neon():
    assert instructions(library("neon"), r"\bfmla\s+v\d+\.4s")
    assert instructions(library("neon"), SVE) == []
    assert instructions(EXTENSION, SVE) == []


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_reachable_only_through_its_entry_point(name):
    exported = output_of("nm", "--dynamic", "--defined-only", library(name))
    assert [line.split()[-1] for line in exported.splitlines()] == ["wholeop_kernel_exports"]
    assert library(name).name not in output_of("objdump", "--private-headers", EXTENSION)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_loaded_only_if_the_cpu_has_its_instructions(name):
    needed = {
        "avx512": {"avx512f", "avx512dq", "avx512bw", "avx512vl"},
        "avx2": {"avx2", "fma"},
        "neon": {"asimd"},
    }[name]
    supported = needed <= set(Path("/proc/cpuinfo").read_text().split())
    assert (name in _native.available_variants()) == supported
    assert (library(name).name in Path("/proc/self/maps").read_text()) == supported
