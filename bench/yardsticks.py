"""Builds yardsticks.cpp for this processor, and calls it."""

import ctypes
import functools
import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from timing import SETTLING_TIME, seconds


@functools.cache
def library() -> ctypes.CDLL:
    root = Path(torch.__file__).parent
    flags = [
        "-std=c++20",
        "-O2",
        "-march=native",
        "-ffp-contract=fast",
        "-fopenmp",
        "-shared",
        "-fPIC",
    ]
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "yardsticks.so")
        source = Path(__file__).with_suffix(".cpp")
        command = [os.environ.get("CXX", "g++"), *flags, f"-I{root / 'include'}", source]
        subprocess.run([*command, root / "lib/libtorch_cpu.so", "-o", built], check=True)
        loaded = ctypes.CDLL(str(built))
    loaded.multiply_and_add.argtypes = [ctypes.c_int64, ctypes.c_int, ctypes.c_float]
    loaded.multiply_and_add.restype = ctypes.c_double
    loaded.multiply_in_tiles.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 3
    return loaded


def peak() -> float:
    """Float32 operations a second on all threads: the best of a few short bursts."""
    burst = functools.partial(library().multiply_and_add, 10**6, len(os.sched_getaffinity(0)), 0.5)
    time.sleep(SETTLING_TIME)
    return burst() / min(seconds(burst) for _ in range(10))


def brgemm_seconds(rows: int, depth: int, columns: int, calls: int) -> float:
    """For that many products, each of matrices of its own."""
    shapes = [(rows, depth), (depth, columns), (rows, columns)]
    products = [[torch.randn(shape) for shape in shapes] for _ in range(calls)]

    def run() -> None:
        for matrices in products:
            library().multiply_in_tiles(*(x.data_ptr() for x in matrices), rows, depth, columns)

    run()
    a, b, c = products[0]
    torch.testing.assert_close(c, a @ b, rtol=0, atol=1e-3)
    return sum(seconds(run) for _ in range(3)) / 3
