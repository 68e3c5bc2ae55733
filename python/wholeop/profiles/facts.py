"""What a rule can know of a composite: its attributes, its constant operands, and other facts."""

import functools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from wholeop._catalogue import encoding, selecting, signatures
from wholeop.profiles import constants

Type = tuple[list[int], bytes]
GROUPS = ("has", "reads", "rank", "dtype", "shape")
ATTENTION = "scaled_dot_product_attention"
PREFIX = "composite."
ELEMENT_TYPE = re.compile(
    r"u?i(2|4|8|16|32|64)|i1|bf16|tf32|f(16|32|64)|f[468]E\dM\d[A-Z\d]*|complex<f(32|64)>"
)

_INDEXED = re.compile(r"(.+)\[(-?\d{1,3})\]", re.ASCII)
_KINDS_OF_GROUPS = {"has": "bool", "rank": "count", "dtype": "dtype", "shape": "count[]"}


@dataclass(frozen=True)
class Vocabulary:
    """The names that a built-in composite has in any of its uses."""

    operands: list[str]
    optional: set[str]
    has_lists: bool
    results: list[str]
    kinds: dict[str, str]
    """The type of each attribute and fact, with ``?`` if it can be absent."""
    versions: list[int]
    plain_versions: list[int]


def bare(name: str) -> str:
    return name.removeprefix(PREFIX)


@functools.cache
def vocabulary(name: str) -> Vocabulary | None:
    """None for a composite that is not ours."""
    if not name.startswith(PREFIX) or bare(name) not in selecting.COMPOSITES:
        return None
    entry = selecting.CATALOGUE[bare(name)]
    listed, _, results = signatures.parts(bare(name))
    operands = [each.rstrip("?[]") for each in listed]
    optional = {each.rstrip("?[]") for each in listed if each.endswith("?")}
    kinds = dict.fromkeys(operands, "constant?")
    for operand in operands:
        for group, kind in _KINDS_OF_GROUPS.items():
            may_lack = operand in optional and group != "has"
            kinds[f"{group}.{operand}"] = kind + "?" * may_lack
    kinds |= {f"reads.{each}": "bool" for each in [*results, *range(len(results))]}
    kinds |= dict(re.findall(r"(\w+): ([\w\[\]?]+)", signatures.signature(bare(name))))
    if "normalized_shape" in kinds:
        kinds["normalized_rank"] = "count"
    if kinds.get("dim", "").rstrip("?") == "i64":
        kinds["dim_from_end"] = kinds["dim"]
    if bare(name) == "rms_norm":
        kinds["eps"] = "f64"
    if bare(name).startswith(ATTENTION):
        kinds |= {"has_default_scale": "bool", "mask_type": "i64"}
    has_lists = any("[]" in each for each in listed)
    return Vocabulary(
        operands, optional, has_lists, results, kinds, entry["versions"], entry["plain_versions"]
    )


def indexed(name: str) -> tuple[str, int | None]:
    """Splits a name such as ``shape.key[2]``."""
    found = _INDEXED.fullmatch(name)
    return (found[1], int(found[2])) if found else (name, None)


def shown(value: Any) -> str:
    """As a profile would write it."""
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else text[:77] + "..."


class UnfitError(Exception):
    """The rule does not apply to this use. The text says why."""


class Use:
    """One use of a composite. The extension gives the arguments."""

    def __init__(
        self,
        name: str,
        has_foreign_types: bool,
        version: int,
        operands: list[Type],
        results: list[Type],
        unread: list[int],
        attributes: dict[str, Any],
        sources: list[list[constants.Step]],
    ) -> None:
        self.name, self.version, self.has_foreign_types = name, version, has_foreign_types
        self.operands, self.results, self.unread = operands, results, unread
        self._sources = sources
        self.vocabulary = known = vocabulary(name)
        listed, given = (known.operands, known.results) if known else ([], [])
        self.operand_names = _names(attributes.get("operand_names", listed), len(operands))
        self.result_names = _names(attributes.get("result_names", given), len(results))

        self._facts = dict(attributes)
        for each, (shape, dtype) in zip(self.operand_names, operands, strict=True):
            self._facts |= {f"has.{each}": True, f"rank.{each}": len(shape)}
            self._facts |= {f"dtype.{each}": dtype, f"shape.{each}": shape}
        for place, each in enumerate(self.result_names):
            self._facts[f"reads.{each}"] = self._facts[f"reads.{place}"] = place not in unread
        self.has_our_signature = True
        if known and version in known.versions and not has_foreign_types:
            try:
                self._facts |= self._derived_facts(known)
            except (LookupError, TypeError, ValueError):
                self.has_our_signature = False

    def is_operand(self, name: str) -> bool:
        return name in self.operand_names and name not in self._facts

    def type_of(self, operand: str) -> Type:
        return self.operands[self.operand_names.index(operand)]

    def fact(self, name: str) -> Any:
        """As the extension takes it. Raises UnfitError if this use has none."""
        if name in self._facts:
            return self._facts[name]
        if self.is_operand(name):
            value = constants.value_of(self._sources[self.operand_names.index(name)])
            if value is None:
                raise UnfitError(f"the operand {name} is not a constant")
            return value
        whole, index = indexed(name)
        if index is not None:
            values = self.fact(whole)
            if not isinstance(values, list) or not -len(values) <= index < len(values):
                raise UnfitError(f"{whole} is {shown(_plain(values))}, with no place {index}")
            return values[index]
        if name.startswith(("has.", "reads.")):
            return False
        raise UnfitError(f"it has no {name}")

    def value(self, name: str) -> Any:
        """A fact as a profile would write it."""
        return _plain(self.fact(name))

    def rounded(self, name: str, wanted: Any) -> Any:
        """``wanted`` in the precision of a constant operand, since a float32 is never quite 0.9."""
        whole, _ = indexed(name)
        if isinstance(wanted, list):
            return [self.rounded(name, each) for each in wanted]
        if not isinstance(wanted, float) or not self.is_operand(whole):
            return wanted
        dtype = encoding.decode(self.type_of(whole)[1])
        if not dtype.is_floating_point:
            return wanted
        return torch.tensor(wanted, dtype=dtype, device="cpu").item()

    def _derived_facts(self, known: Vocabulary) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if "normalized_rank" in known.kinds:
            facts["normalized_rank"] = len(self._facts["normalized_shape"])
        if "dim_from_end" in known.kinds and "dim" in self._facts:
            first = next((x for x in ("self", "input") if x in self.operand_names), None)
            shape, _ = self.type_of(first) if first else self.operands[0]
            rank = max(len(shape), 1)
            facts["dim_from_end"] = self._facts["dim"] % rank - rank
        if bare(self.name) == "rms_norm" and "eps" not in self._facts:
            wide = torch.float64 if self._facts["dtype.input"] == b"f64" else torch.float32
            facts["eps"] = torch.finfo(wide).eps
        if "mask_type" in known.kinds:
            width = self.type_of("query")[0][3]
            facts["has_default_scale"] = math.isclose(self._facts["scale"] * width**0.5, 1)
            facts["mask_type"] = self._facts["is_causal"] + 2 * ("attn_mask" in self.operand_names)
        return facts


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(each) for each in value]
    return value.decode() if isinstance(value, bytes) else encoding.decode(value)


def _names(given: Any, count: int) -> list[str]:
    """By place, where there are none that fit."""
    if isinstance(given, list) and len(given) == count:
        return [str(name).rstrip("?") for name in given]
    return [str(place) for place in range(count)]
