"""Every case of the three suites, and what it means to run one."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import module_suite
import op_suite
import optimizer_suite
import torch
from comparison import Mismatch

import wholeop

SUITES = {"op": op_suite, "module": module_suite, "optim": optimizer_suite}
DTYPES = ["float32", "float64", "bfloat16", "float16", "int64", "bool", "complex64"]
# Each sample costs a compile, and a few entries have hundreds, so a seed chooses this many.
FLOAT32_SAMPLES = 32
OTHER_DTYPE_SAMPLES = 4


@dataclass(frozen=True)
class Case:
    suite: str
    name: str
    dtype: str
    check: str
    function: Callable

    @property
    def key(self):
        return f"{self.suite} {self.name} {self.dtype} {self.check}"

    def run(self, samples=None):
        """Gives a status and a detail. Only "pass" would pass in strict mode."""
        wholeop.reset_metrics()
        limit = samples or (FLOAT32_SAMPLES if self.dtype == "float32" else OTHER_DTYPE_SAMPLES)
        try:
            with warnings.catch_warnings(action="ignore"):
                self.function(limit)
        except Mismatch as mismatch:
            return mismatch.status, str(mismatch)
        except Exception as error:
            return "error", f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        fallbacks = wholeop.metrics().fallbacks
        if not fallbacks:
            return "pass", ""
        reason = ""
        try:
            with warnings.catch_warnings(action="ignore"), wholeop.options(strict=True):
                self.function(limit)
        except Exception as error:
            reason = str(error).partition(", since ")[2].partition(". Strict")[0]
        return "fallback", f"{', '.join(fallbacks)}: {reason}"


def all_cases(dtypes=DTYPES):
    wanted = [getattr(torch, name) for name in dtypes]
    found = [
        Case(suite, name, str(dtype).removeprefix("torch."), check, function)
        for suite, module in SUITES.items()
        for name, dtype, check, function in module.cases(wanted)
    ]
    return sorted(found, key=lambda case: DTYPES.index(case.dtype))
