"""Test vectors for the composites of the catalogue."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from wholeop._bringup import examples, vectors
from wholeop._bringup.subjects import Subject
from wholeop._catalogue import decompositions, selecting
from wholeop._export.adapting import Adapter
from wholeop._io import stablehlo_files

_EXTREMES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 30.0, -30.0, 1e-20, 1e4, -1e3]
# With those that work element by element, these take any float as their first operand.
_TAKE_EXTREMES = {
    *("argmax", "argmin", "cumsum", "layer_norm", "log_softmax", "logsumexp", "max_pool2d", "mean"),
    *("rms_norm", "rope", "safe_softmax", "softmax", "sort", "swiglu", "topk"),
}


def vectors_of(
    names: Iterable[str], adapter: Adapter, rtol: float | None, leave_out: Callable[[str], None]
) -> Iterator[vectors.Vector]:
    """``leave_out`` is told of each composite that the backend's form cannot hold, and why."""
    for name in names:
        for number, example in enumerate(examples.of(name)):
            subject = Subject(stablehlo_files.read(example.module().encode(), name), adapter, rtol)
            (site,) = subject.composites()
            operands = example.operands()
            cases = {example.case: operands}
            if number == 0 and _takes_extremes(name) and operands[0].is_floating_point():
                cases["extremes"] = [_with_extremes(operands[0]), *operands[1:]]
            for case, given in cases.items():
                values = dict(zip(site.operands, given, strict=True))
                (expectation,) = subject.expectations([site], values)
                try:
                    yield vectors.vector_of(subject, expectation, values, case=case)
                except stablehlo_files.ModuleError as error:
                    leave_out(str(error))


def _takes_extremes(name: str) -> bool:
    if "polynomial" in name:  # For NaN, eager gives whatever was in a register.
        return False
    overloads = map(decompositions.overload, selecting.CATALOGUE[name]["aten"])
    return name in _TAKE_EXTREMES or any(torch.Tag.pointwise in op.tags for op in overloads)


def _with_extremes(x: Tensor) -> Tensor:
    """Spread out, so that a row has few."""
    flat = x.flatten().clone()
    spread = flat[:: max(len(flat) // len(_EXTREMES), 1)][: len(_EXTREMES)]
    spread.copy_(torch.tensor(_EXTREMES[: len(spread)]))
    return flat.view(x.shape)
