"""Some uses of each composite, with operands. `make catalogue` takes them from the tests' cases."""

import functools
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from wholeop import _native, engine
from wholeop._catalogue import decompositions, encoding, selecting, signatures
from wholeop._options import options
from wholeop._program import stablehlo

USES = Path(__file__).with_name("examples.jsonl")
"""A line has a composite's name, what the use shows, its types and its attributes."""
OPERANDS = USES.with_suffix(".safetensors")
"""The bytes of each line's operands, one after the other, under the line's number."""

_Types = list[tuple[list[int], str]]


@dataclass
class Example:
    number: int
    name: str
    case: str
    operand_types: _Types
    result_types: _Types
    attributes: dict[str, Any]

    def operands(self) -> list[Tensor]:
        data, found = _operands()[str(self.number)], []
        for shape, name in self.operand_types:
            found.append(torch.empty(shape, dtype=encoding.decode(name.encode()), device="cpu"))
            own = found[-1].view(-1).view(torch.uint8)
            own[:], data = data[: len(own)], data[len(own) :]
        return found

    def module(self) -> str:
        """It has the composite once, and takes its operands."""
        entry, attributes = selecting.CATALOGUE[self.name], dict(self.attributes)
        labels = signatures.operand_names(self.name, attributes, len(self.operand_types))
        has_names, given = (
            attributes.pop("operand_names", None),
            attributes.pop("result_names", None),
        )
        named = []
        for label, (shape, dtype) in zip(labels, self.operand_types, strict=True):
            key, _, position = label.partition(".")
            named.append((key, int(position) if position else None, shape, dtype.encode()))
        if entry["recorded"]:
            return _recorded(entry["aten"][0], named, encoding.decode(attributes))
        places = map(entry["result_names"].index, given) if given else range(len(self.result_types))
        results = zip(places, self.result_types, strict=True)
        typed = [(place, shape, dtype.encode()) for place, (shape, dtype) in results]
        text = _native.emit_alone(self.name, named, has_names is not None, typed, attributes)
        return str(engine.mlir_tools().pretty(text))


def of(name: str) -> list[Example]:
    return _examples()[name]


def _recorded(aten: str, operands: list[Any], attributes: dict[str, Any]) -> str:
    """PyTorch's decompositions exist only as they are recorded."""
    op = decompositions.overload(aten)
    given: dict[str, Any] = dict(attributes)
    for key, position, shape, dtype in operands:
        tensor = torch.ones(shape, dtype=encoding.decode(dtype)).to("wholeop")
        given[key] = tensor if position is None else [*given.get(key, []), tensor]
    given["device"] = torch.device("wholeop")
    schema = op._schema.arguments
    with options(composites=True, decompose=False):
        results = op(
            *(given.get(argument.name) for argument in schema if not argument.kwarg_only),
            **{a.name: given[a.name] for a in schema if a.kwarg_only and a.name in given},
        )
        return stablehlo(
            [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]
        )


@functools.cache
def _examples() -> dict[str, list[Example]]:
    def with_dtypes(table: dict[str, Any]) -> Any:
        return table["type"].encode() if table.keys() == {"type"} else table

    found = defaultdict(list)
    for number, line in enumerate(USES.read_text().splitlines()):
        example = Example(number, *json.loads(line, object_hook=with_dtypes))
        found[example.name].append(example)
    return dict(found)


@functools.cache
def _operands() -> dict[str, Tensor]:
    return safetensors.torch.load_file(OPERANDS)
