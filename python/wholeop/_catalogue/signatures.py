"""The signature of each composite, derived as the recorder derives it."""

import functools
import re
from typing import Any

import torch

from wholeop import _native
from wholeop._catalogue import specification
from wholeop._catalogue.decompositions import overload
from wholeop._catalogue.selecting import CATALOGUE

_HEADER = """\
# Composites

Each is emitted as `stablehlo.composite "composite.<name>"`. A signature reads
`(operands){attributes} -> results`, where `?` marks what can be absent and `[]` a list of tensors.
A composite that can omit operands names those present in the attribute `operand_names`, and one
that can omit results does so in `result_names`. A `dtype` attribute is an MLIR element type, and a
`scalar` is an i64, an f64, a bool, or a list of a complex number's two parts. Decompositions may
hold `chlo.erf` composites.

Those marked † take their decomposition from PyTorch. A signature never changes under its version.
`wholeop ops` prints this page, and `wholeop ops NAME` shows a decomposition.
[The specification](specification.md) says what the common ones mean.

These are emitted as the earliest version that has all of a call's arguments and results:

- Version 2 of `scaled_dot_product_attention` and its gradient adds `spelled_out`, `hidden` and
  `fill`. Version 3 adds `softcap`, `sinks`, the window, the segments, the positions, `key_mask` and
  `mask_value`.
- Version 4 of `linear_cross_entropy` adds `scale`, `softcap`, `entropy`, `logsumexp`,
  `log_prob_sum` and the gradients of the last two.
- Version 2 of `rms_norm`, and version 4 of its gradient, add `min_rms`.

| Composite | Version | Signature | Recorded from | Kernel |
| --- | --- | --- | --- | --- |
"""

_ATTRIBUTE_TYPES = {
    "SymInt": "i64",
    "int": "i64",
    "float": "f64",
    "number": "scalar",
    "ScalarType": "dtype",
    "str": "string",
    "bool": "bool",
}


def _describe(kind: Any) -> str:
    if isinstance(kind, torch.OptionalType):
        return _describe(kind.getElementType()) + "?"
    if isinstance(kind, torch.ListType):
        return _describe(kind.getElementType()) + "[]"
    return _ATTRIBUTE_TYPES.get(str(kind), str(kind))


@functools.cache
def signature(name: str) -> str:
    entry = CATALOGUE[name]
    named = ", ".join(entry["result_names"] or specification.result_names(name))
    if given := entry["signature"]:
        return re.sub(r"\d+$", f"({named})", given) if named else given
    schema = overload(entry["aten"][0])._schema
    operands, attributes = [], []
    for argument in schema.arguments:
        declared = _native.declaration(name, argument.name, _describe(argument.real_type))
        if declared is None:
            continue
        key, kind = declared
        if kind.startswith("Tensor") or key in entry["scalar_operands"]:
            operands.append(key + kind.removeprefix("Tensor").removeprefix("scalar"))
        elif key not in ("generator", "layout", "device", "pin_memory"):
            attributes.append(f"{key}: {kind}")
    attributes += filter(None, [entry["more_attributes"]])
    if entry["random"]:
        operands += ["seed", "offset"]
    results = f"({named})" if named else len(schema.returns)
    return f"({', '.join(operands)}){{{', '.join(attributes)}}} -> {results}"


def parts(name: str) -> tuple[list[str], list[str], list[str]]:
    """The names of the operands, with any ``?``, of the attributes and of the results."""
    operands, attributes, results = re.split(r"\)\{|\} -> ", signature(name)[1:])
    return (
        re.findall(r"[^, ]+", operands),
        re.findall(r"(\w+):", attributes),
        [str(i) for i in range(int(results))] if results.isdigit() else re.findall(r"\w+", results),
    )


def operand_names(name: str, attributes: dict[str, Any], count: int) -> list[str]:
    """Of one use, where an element of a list is like ``tensors.0``."""
    if "operand_names" in attributes:
        return list(attributes["operand_names"])
    listed = [each.rstrip("?") for each in parts(name)[0]]
    lists = [place for place, each in enumerate(listed) if each.endswith("[]")]
    for place in lists[:1]:
        key = listed[place].rstrip("?[]")
        listed[place : place + 1] = [f"{key}.{i}" for i in range(count - len(listed) + 1)]
    return listed


def entries() -> list[dict[str, Any]]:
    """The catalogue of composites."""
    kernels = {target: platform for target, platform, _ in _native.kernel_handlers()}
    return [
        {
            "name": name,
            "version": entry["version"],
            "signature": signature(name),
            "aten": entry["aten"],
            "decomposition_from": "PyTorch" if entry["recorded"] else "wholeop",
            "kernels": [kernels[target] for target in [f"wholeop_{name}"] if target in kernels],
            "splits": entry["splits"],
        }
        for name, entry in CATALOGUE.items()
        if entry["version"] > 0
    ]


def page() -> str:
    """The catalogue, in Markdown."""
    rows = (
        f"| `{entry['name']}` | {entry['version']} | `{entry['signature']}` | "
        f"{', '.join(f'`{op}`' for op in entry['aten']) or 'its own signature'}"
        f"{' †' if entry['decomposition_from'] == 'PyTorch' else ''} | "
        f"{', '.join(entry['kernels'])} |\n"
        for entry in entries()
    )
    return _HEADER + "".join(rows)
