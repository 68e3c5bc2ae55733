"""Calls the ATen op that a composite was recorded from."""

import math
from typing import Any

import torch
from torch import Tensor

from wholeop import _native
from wholeop._bringup.references.uses import Use
from wholeop._catalogue.decompositions import overload
from wholeop._catalogue.selecting import CATALOGUE

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def call(use: Use) -> list[Any]:
    """Through the first of the entry's overloads that takes these operands."""
    *others, last = CATALOGUE[use.name]["aten"]
    for name in others:
        try:
            return _call(overload(name), use)
        except (RuntimeError, TypeError):
            continue
    return _call(overload(last), use)


def _call(op: Any, use: Use) -> list[Any]:
    given, passed = {}, {}
    for argument in op._schema.arguments:
        declared = _native.declaration(use.name, argument.name, "")
        value = _left_out(argument, use) if declared is None else use.given.get(declared[0])
        if isinstance(value, Tensor):
            if "Tensor" not in str(argument.type) and value.dim() > 0:
                raise TypeError(f"{argument.name} is a number")
            value = value.clone() if "Tensor" in str(argument.type) else value.item()
        elif argument.name == "reduction" and isinstance(value, str):
            value = _REDUCTIONS[value]
        elif argument.name == "padding_idx" and value is None:
            value = -1
        elif str(argument.type) == "number" and isinstance(value, list):
            value = complex(*value)
        passed[declared[0] if declared else ""] = value
        if value is not None or not argument.has_default_value():
            given[argument.name] = value
    found = op(**given)
    results = list(found) if isinstance(found, tuple | list) else [found]
    # Further results are the operands that it has overwritten.
    return results + [passed.get(name) for name in use.all_results[len(results) :]]


def _left_out(argument: Any, use: Use) -> Any:
    """For an argument of the schema that the signature lacks."""
    shape, dtype = use.results[0]
    match argument.name:
        case "output_mask":
            return [place in use.places for place in range(len(use.all_results))]
        case "input_dtype":
            return dtype
        case "dtype":
            return None if use.self.dtype.to_real() == dtype else dtype
        case "N" | "C" | "HxW":
            samples, channels, *positions = use.input.shape
            return {"N": samples, "C": channels, "HxW": math.prod(positions)}[argument.name]
        case "num_weights":
            return shape[0]
        case "bias_sizes":
            return [use.grad_output.shape[1]]
        case "half_to_float":
            return False
    return None


def stable_topk(use: Use) -> list[Tensor]:
    """``torch.topk`` may give equal elements in any order."""
    found = torch.sort(use.self, dim=use.dim, descending=use.largest, stable=True)
    return [x.narrow(use.dim, 0, use.k) if x.dim() else x for x in found]


def unless_tied(use: Use) -> list[Any]:
    """For a value and its place in a line, which is open if the line has that value twice."""
    values, places = call(use)
    lined_up = values if use.keepdim or not use.self.dim() else values.unsqueeze(use.dim)
    is_same = (use.self == lined_up) | (use.self.isnan() & lined_up.isnan())
    return [values, None if is_same.sum() > values.numel() else places]
