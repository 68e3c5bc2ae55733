"""A user's script, which check_versions.sh type-checks against the installed wheel.

`assert_type` fails on Any, and --strict fails on an ignore that is not needed.
"""

from collections import Counter
from typing import assert_type

import torch

import wholeop


@wholeop.composite("acme.scale")
def scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    return x * factor


def main(x: torch.Tensor, model: torch.nn.Linear) -> None:
    with wholeop.options(kernels="-gelu", strict=True):
        assert_type(wholeop.stablehlo(scale(x, 2.0)), str)
    assert_type(scale(x, 2.0), torch.Tensor)
    assert_type(wholeop.mark(model, {torch.nn.Linear: "acme.linear"}), torch.nn.Linear)
    assert_type(wholeop.metrics().fallbacks, Counter[str])
    assert_type(wholeop.load("out"), wholeop.Step)
    # This class is the extension's, so its type comes from a stub.
    assert_type(wholeop.OutOfRangeError().__cause__, BaseException | None)

    scale(x, "twice")  # type: ignore[arg-type]
    wholeop.stablehlo(x, stage="last")  # type: ignore[arg-type]
    wholeop.options(kernel=False)  # type: ignore[call-arg]
