"""Works out what a rule makes of one use of a composite. The extension then rewrites the module."""

import math
from typing import Any, NamedTuple

from wholeop.profiles import facts, rules
from wholeop.profiles.facts import UnfitError, Use, shown

_ZEROS, _ONES, _CAUSAL_MASK = range(3)
_NORMS = ("layer_norm", "rms_norm", "group_norm")


class Port(NamedTuple):
    place: int
    permutation: list[int] | None
    shape: list[int] | None
    dtype: bytes | None
    copies: int


class Adaptation(NamedTuple):
    rule: int
    name: str
    version: int
    attributes: dict[str, Any]
    operands: list[Port]
    results: list[Port]
    folded: list[int]
    fills: list[tuple[int, list[int], bytes]]
    operand_names: list[str]


def adapted(use: Use, rule: rules.Rule) -> Adaptation:
    """Raises UnfitError with the first condition that fails."""
    _require_conditions(use, rule)
    attributes = {name: setting.of(use) for name, setting in rule.attributes.items()}
    names, types, fills = list(use.operand_names), list(use.operands), []
    movable = {names.index(name) for name in rule.moved if use.is_operand(name)}
    ports = rule.operands
    if ports is None:
        if facts.bare(use.name).startswith(facts.ATTENTION) and "hidden" in names:
            # The consumer would take it for a mask.
            raise UnfitError("it has the operand hidden, which `operands` must list")
        ports = [rules.Port(place) for place in range(len(names)) if place not in movable]
    operands = []
    for port in ports:
        if isinstance(port.source, str) and port.source not in names:
            if port.fill:
                fills.append(_fill(use, port.source))
                names.append(port.source)
                types.append(fills[-1][1:])
            elif use.vocabulary and port.source in use.vocabulary.optional:
                continue
        operands.append(_port(port, names, types, "operand"))
    places = [port.place for port in operands]
    for place, name in enumerate(names):
        if places.count(place) > 1:
            raise UnfitError(f"`operands` lists {name} twice")
        if place not in places and place not in movable:
            raise UnfitError(f"it has the operand {name}, which `operands` omits")
    folded = sorted(movable - set(places))
    given = rule.results or [rules.Port(place) for place in range(len(use.results))]
    results = [_port(port, use.result_names, use.results, "result") for port in given]
    return Adaptation(
        rule.number, rule.target, rule.version, attributes, operands, results, folded, fills, names
    )


def can_fill(composite: str, operand: str) -> bool:
    if composite == facts.PREFIX + facts.ATTENTION:
        return operand == "attn_mask"
    return operand in ("weight", "bias") and composite in [facts.PREFIX + norm for norm in _NORMS]


def _require_conditions(use: Use, rule: rules.Rule) -> None:
    if use.has_foreign_types:
        raise UnfitError("it has a dynamic shape, or a type that rules cannot describe")
    if (versions := rule.versions) is not None and use.version not in versions:
        is_later = use.vocabulary and use.version in use.vocabulary.versions
        hint = "; `from_version` can name it" if is_later and rule.source_version is None else ""
        raise UnfitError(f"its version is {use.version}, not {_either(versions)}{hint}")
    if not use.has_our_signature:
        raise UnfitError("it has our name, but not our signature")
    for name, given in rule.when.items():
        value = use.value(name)
        wanted = use.rounded(name, given)
        if value != wanted and not (isinstance(wanted, list) and value in wanted):
            is_choice = isinstance(given, list) and not isinstance(value, list)
            raise UnfitError(
                f"{name} is {shown(value)}, not {_either(given) if is_choice else shown(given)}"
            )
    for first, *others in rule.equal:
        for other in others:
            if (left := use.value(first)) != (right := use.value(other)):
                raise UnfitError(f"{first} is {shown(left)}, but {other} is {shown(right)}")
    for name in rule.constants:
        if use.is_operand(name) or not (use.vocabulary and name in use.vocabulary.optional):
            use.fact(name)


def _either(values: list[Any]) -> str:
    return " or ".join(map(shown, values[:8])) + " or ..." * (len(values) > 8)


def _fill(use: Use, operand: str) -> tuple[int, list[int], bytes]:
    """The operand that changes nothing."""
    if not can_fill(use.name, operand):
        raise UnfitError(f"it has no operand {operand}, and `fill` cannot supply one")
    if operand == "attn_mask":
        (query, dtype), (key, _) = use.type_of("query"), use.type_of("key")
        return _CAUSAL_MASK if use.fact("is_causal") else _ZEROS, [1, 1, query[2], key[2]], dtype
    is_grouped = facts.bare(use.name) == "group_norm"
    shape = [use.fact("shape.input[1]")] if is_grouped else use.fact("normalized_shape")
    return _ONES if operand == "weight" else _ZEROS, shape, use.operands[-1][1]


def _port(port: rules.Port, names: list[str], types: list[facts.Type], what: str) -> Port:
    place = names.index(port.source) if port.source in names else port.source
    if not isinstance(place, int) or not 0 <= place < len(types):
        raise UnfitError(f"it has no {what} {place}")
    shape, dtype = types[place]
    order = [0, *range(2, len(shape)), 1] if isinstance(port.permute, str) else port.permute
    if order and len(order) != len(shape):
        raise UnfitError(
            f"the {what} {names[place]} has rank {len(shape)}, and `permute` needs {len(order)}"
        )
    if port.dtype and b"i" not in dtype:
        raise UnfitError(
            f"the {what} {names[place]} is {dtype.decode()}, and `dtype` needs indices"
        )
    shape = [shape[dim] for dim in order] if order else shape
    if port.flatten:
        kept = shape[-1:] if port.flatten == "leading" else []
        shape = [math.prod(shape[: len(shape) - len(kept)]), *kept]
    shape = [1] * (port.rank - len(shape)) + shape
    return Port(
        place, order or None, shape, port.dtype.encode() if port.dtype else None, port.copies
    )
