"""Works out what a rule makes of one use of a composite. The extension then rewrites the module."""

import math
import struct
from typing import Any, NamedTuple

import torch

from wholeop._catalogue import selecting, signatures
from wholeop.profiles import rules

_Type = tuple[list[int], bytes]
_ZEROS, _ONES, _CAUSAL_MASK = range(3)
_ATTENTION = "scaled_dot_product_attention"
_EARLIER = {_ATTENTION: (1, 2), "rms_norm": (1,), "linear_cross_entropy": (1,)}
"""Versions that are still emitted. A rule must name a later one, whose attributes it might drop."""


class Port(NamedTuple):
    place: int
    permutation: list[int] | None
    shape: list[int] | None
    dtype: bytes | None
    copies: int


class Adaptation(NamedTuple):
    name: str
    version: int
    attributes: dict[str, Any]
    operands: list[Port]
    results: list[Port]
    fills: list[tuple[int, list[int], bytes]]
    operand_names: list[str]


class _UnfitError(Exception):
    """The rule does not apply to this use."""


class Use:
    def __init__(
        self,
        name: str,
        version: int,
        operands: list[_Type],
        results: list[_Type],
        unread: list[int],
        attributes: dict[str, Any],
    ) -> None:
        self._operands, self._results, self._version = operands, results, version
        self._bare = name.removeprefix("composite.")
        entry = selecting.CATALOGUE.get(self._bare) if self._bare != name else None
        self._own_version = entry["version"] if entry else None
        earlier = _EARLIER.get(self._bare.removesuffix("_backward"), ()) if entry else ()
        self._must_be_named = bool(earlier) and version not in earlier
        if version in earlier:
            self._own_version = version
        listed, _, given = signatures.parts(self._bare) if entry else ([], [], [])
        self._operand_names = _names(attributes.get("operand_names", listed), len(operands))
        self._result_names = _names(attributes.get("result_names", given), len(results))
        self._optional = {each[:-1] for each in listed if each.endswith("?")}

        self._facts = dict(attributes)
        for each, (shape, dtype) in zip(self._operand_names, operands, strict=True):
            self._facts |= {f"has.{each}": True, f"rank.{each}": len(shape)}
            self._facts[f"dtype.{each}"] = dtype.decode()
        for place, each in enumerate(self._result_names):
            self._facts[f"reads.{each}"] = place not in unread
        if entry and version == self._own_version:
            try:
                self._facts |= self._derived_facts()
            except (LookupError, TypeError, ValueError):
                self._own_version = -1  # It only has the name of one of ours.

    def adapted(self, rule: rules.Rule) -> Adaptation | None:
        if self._must_be_named and rule.source_version is None:
            return None
        versions = {rule.source_version, self._own_version} - {None}
        if versions - {self._version} or not all(self._holds(*each) for each in rule.when.items()):
            return None
        try:
            return self._adapt(rule)
        except _UnfitError:
            return None

    def _derived_facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if "normalized_shape" in self._facts:
            facts["normalized_rank"] = len(self._facts["normalized_shape"])
        if self._bare == "rms_norm" and "eps" not in self._facts:
            wide = torch.float64 if self._facts["dtype.input"] == "f64" else torch.float32
            facts["eps"] = torch.finfo(wide).eps
        if self._bare.startswith(_ATTENTION):
            width = self._operand("query")[0][3]
            facts["has_default_scale"] = math.isclose(self._facts["scale"] * width**0.5, 1)
            facts["mask_type"] = self._facts["is_causal"] + 2 * ("attn_mask" in self._operand_names)
        return facts

    def _operand(self, name: str) -> _Type:
        return self._operands[self._operand_names.index(name)]

    def _holds(self, name: str, wanted: Any) -> bool:
        value = self._facts.get(name, False if name.startswith(("has.", "reads.")) else None)
        return bool(value == wanted or (isinstance(wanted, list) and value in wanted))

    def _adapt(self, rule: rules.Rule) -> Adaptation:
        names, types, fills = list(self._operand_names), list(self._operands), []
        if rule.operands is None and self._bare.startswith(_ATTENTION) and "hidden" in names:
            raise _UnfitError  # The consumer would take it for a mask.
        operands = []
        for port in _listed(rule.operands, names):
            if isinstance(port.source, str) and port.source not in names:
                if not port.fill and port.source in self._optional:
                    continue
                fills.append(self._fill(port))
                names.append(port.source)
                types.append(fills[-1][1:])
            operands.append(_port(port, names, types))
        # An operand that was left out would change the meaning.
        if sorted(port.place for port in operands) != list(range(len(names))):
            raise _UnfitError
        given = self._result_names
        results = [_port(port, given, self._results) for port in _listed(rule.results, given)]
        attributes = {name: self._setting(each) for name, each in rule.attributes.items()}
        return Adaptation(rule.target, rule.version, attributes, operands, results, fills, names)

    def _fill(self, port: rules.Port) -> tuple[int, list[int], bytes]:
        """The operand that changes nothing."""
        if not port.fill or self._own_version is None:
            raise _UnfitError
        if port.source == "attn_mask" and self._bare == _ATTENTION:
            (query, dtype), (key, _) = self._operand("query"), self._operand("key")
            kind = _CAUSAL_MASK if self._facts["is_causal"] else _ZEROS
            return kind, [1, 1, query[2], key[2]], dtype
        if port.source in ("weight", "bias") and self._bare in (
            "layer_norm",
            "rms_norm",
            "group_norm",
        ):
            shape = self._facts.get("normalized_shape") or [self._facts.get("C")]
            return _ONES if port.source == "weight" else _ZEROS, shape, self._operands[-1][1]
        raise _UnfitError

    def _setting(self, setting: rules.Setting) -> Any:
        if setting.source is not None and setting.source not in self._facts:
            raise _UnfitError
        value = setting.value if setting.source is None else self._facts[setting.source]
        return _typed(value, setting.type) if setting.type else value


def _names(given: Any, count: int) -> list[str]:
    """By place, where there are none that fit."""
    if isinstance(given, list) and len(given) == count:
        return [str(name).rstrip("?") for name in given]
    return [str(place) for place in range(count)]


def _listed(ports: list[rules.Port] | None, names: list[str]) -> list[rules.Port]:
    return [rules.Port(place) for place in range(len(names))] if ports is None else ports


def _port(port: rules.Port, names: list[str], types: list[_Type]) -> Port:
    place = names.index(port.source) if port.source in names else port.source
    if not isinstance(place, int) or not 0 <= place < len(types):
        raise _UnfitError
    shape, dtype = types[place]
    order = [0, *range(2, len(shape)), 1] if isinstance(port.permute, str) else port.permute
    if (order and len(order) != len(shape)) or (port.dtype and b"i" not in dtype):
        raise _UnfitError
    shape = [shape[dim] for dim in order] if order else shape
    if port.flatten:
        kept = shape[-1:] if port.flatten == "leading" else []
        shape = [math.prod(shape[: len(shape) - len(kept)]), *kept]
    shape = [1] * (port.rank - len(shape)) + shape
    return Port(
        place, order or None, shape, port.dtype.encode() if port.dtype else None, port.copies
    )


def _typed(value: Any, kind: str) -> Any:
    """As MLIR syntax."""
    if isinstance(value, list):
        return [_typed(element, kind) for element in value]
    if not isinstance(value, int | float):
        raise _UnfitError
    try:
        packed = struct.pack(">" + rules.NUMBER_TYPES[kind], value)
    except (struct.error, OverflowError):
        raise _UnfitError from None
    return (f"0x{packed.hex()} : {kind}" if kind[0] == "f" else f"{int(value)} : {kind}",)
