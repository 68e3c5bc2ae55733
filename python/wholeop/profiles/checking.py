"""Refuses a rule or a ``keep`` that could never match, whatever the module."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from wholeop import _native
from wholeop._catalogue import selecting
from wholeop.profiles import adapting, facts, rules
from wholeop.profiles.facts import Vocabulary, shown
from wholeop.profiles.settings import Setting

_CHOICES: dict[str, list[Any]] = {
    "activation": ["identity", "relu", "relu2", "gelu", "gelu_tanh", "silu"],
    "approximate": ["none", "tanh"],
    "mask_type": [0, 1, 2, 3],
    "mode": ["reduced", "complete", "r"],
    "nonlinearity": ["tanh", "relu"],
    "reduce": ["sum", "prod", "mean", "amax", "amin", "max", "min", "add", "multiply"],
    "reduction": ["none", "mean", "sum"],
    "rounding_mode": ["floor", "trunc"],
    "side": ["left", "right"],
    "UPLO": ["L", "U", "l", "u"],
}
_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    "bool": ("true or false", (bool,)),
    "i64": ("an integer", (int,)),
    "count": ("an integer of at least 0", (int,)),
    "f64": ("a number", (int, float)),
    "scalar": ("a number", (bool, int, float, list)),
    "constant": ("a number", (bool, int, float, list)),
    "string": ("a string", (str,)),
    "dtype": ('an element type such as "f32"', (str,)),
}


def require_kept_matches(pattern: str, taken: dict[str, int]) -> None:
    """``taken`` has the number of the first rule for each composite."""
    names = [pattern]
    if rules.full_name(pattern).startswith(facts.PREFIX):
        ours = [facts.PREFIX + name for name in sorted(selecting.COMPOSITES - {"mm"})]
        names = [name for name in ours if is_kept_by(name, pattern)]
        if facts.bare(pattern) == "mm":
            raise ValueError("a product is a dot_general, which stays unless a rule takes it")
        if not names:
            _require_composite(facts.bare(pattern))
    elif pattern.startswith("stablehlo."):
        raise ValueError(f"{pattern!r:.80} is no composite, and ops that are none always stay")
    if all(name in taken for name in names):
        raise ValueError(
            f"{pattern!r:.80} is never kept, because rule {taken[names[0]]} is for it. What no "
            "rule fits is decomposed."
        )


def is_kept_by(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, rules.full_name(pattern))


class Checker:
    """Takes the rules in order."""

    def __init__(self) -> None:
        self._earlier: dict[str, list[tuple[int, _Needs]]] = {}

    def require_can_match(self, rule: rules.Rule) -> None:
        if rule.source.startswith(facts.PREFIX):
            _require_composite(facts.bare(rule.source))
        elif rule.source.startswith("stablehlo."):
            raise ValueError(f'{rule.source!r:.80} is no composite. For products, use from = "mm".')
        elif "*" in rule.source:
            raise ValueError(f"`from` is one name, not a pattern such as {rule.source!r:.80}")
        known = facts.vocabulary(rule.source)
        if known:
            _require_known_names(rule, known)
        _require_each_operand_once(rule, known)
        for name, setting in rule.attributes.items():
            _require_can_set(name, setting, rule.source)
        needs = _needs_of(rule, known)
        for number, earlier in self._earlier.setdefault(rule.source, []):
            if earlier.follow_from(needs):
                raise ValueError(
                    f"rule {number} takes every {facts.bare(rule.source)} that this one fits. "
                    "Put the narrower rule first."
                )
        self._earlier[rule.source].append((rule.number, needs))


def _require_composite(name: str) -> None:
    if name in selecting.CATALOGUE and name not in selecting.COMPOSITES:
        raise ValueError(f"{name!r} is always plain StableHLO, never a composite")
    rules.require_among(name, selecting.COMPOSITES, "composite")


def _require_known_names(rule: rules.Rule, known: Vocabulary) -> None:
    name = facts.bare(rule.source)
    if rule.source_version is not None and rule.source_version not in known.versions:
        raise ValueError(
            f"from_version cannot be {rule.source_version}: {name} is emitted as version "
            f"{' or '.join(map(str, known.versions))}"
        )
    for ports, names, what in (
        (rule.operands, known.operands, "operand"),
        (rule.results, known.results, "result"),
    ):
        for port in ports or []:
            if isinstance(port.source, str):
                rules.require_among(port.source, names, f"{what} of {name}")
            elif port.source >= len(names) and not known.has_lists:
                raise ValueError(f"{name} has no {what} {port.source}, only {', '.join(names)}")
    for each in rule.constants:
        rules.require_among(each, known.operands, f"operand of {name}")
    for names in rule.equal:
        kinds = {_kind(rule.source, each) for each in names} - {None, "constant", "scalar"}
        if len({str(kind).replace("count", "f64").replace("i64", "f64") for kind in kinds}) > 1:
            raise ValueError(f"{' and '.join(names)} have different types, so are never equal")


def _kind(composite: str, fact: str) -> str | None:
    """Without ``?``. None if only a use can tell."""
    known = facts.vocabulary(composite)
    whole, index = facts.indexed(fact)
    if known is None:
        group = {"has": "bool", "reads": "bool", "rank": "count"}
        return group.get(whole.partition(".")[0]) if "." in whole else None
    rules.require_among(whole, known.kinds, f"attribute or fact of {facts.bare(composite)}")
    kind = known.kinds[whole].rstrip("?")
    if index is not None and not kind.endswith("[]") and kind != "constant":
        raise ValueError(f"{whole} is no list, so there is no {fact}")
    return kind if index is None else kind.removesuffix("[]")


def _allowed_values(composite: str, fact: str, given: Any) -> list[Any]:
    kind = _kind(composite, fact)
    if kind is None:
        return [*given, given] if isinstance(given, list) else [given]
    is_choice = isinstance(given, list)
    if is_choice and kind.endswith("[]"):
        is_choice = any(isinstance(each, list) for each in given)
    values = given if is_choice else [given]
    if not values:
        raise ValueError(f"{fact} has no value that it may take")
    for value in values:
        if kind.endswith("[]") and not isinstance(value, list):
            raise ValueError(f"{fact} is a list, never {shown(value)}")
        for element in value if kind.endswith("[]") else [value]:
            _require_possible(composite, fact, kind.removesuffix("[]"), element)
    return list(values)


def _require_possible(composite: str, fact: str, kind: str, value: Any) -> None:
    what, types = _TYPES[kind]
    is_whole = isinstance(value, float) and value.is_integer() and int in types
    fits = (
        (type(value) in types or is_whole)
        and (kind != "count" or value >= 0)
        and (kind != "dtype" or facts.ELEMENT_TYPE.fullmatch(value) is not None)
    )
    if (kind == "string" or fact == "mask_type") and value not in _CHOICES.get(fact, [value]):
        fits, what = False, " or ".join(map(shown, _CHOICES[fact]))
    if not fits:
        raise ValueError(f"{fact} is {what}, never {shown(value)}")
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"nan equals nothing, so {fact} cannot match it")
    if fact == "dim_from_end" and value >= 0:
        raise ValueError(f"dim_from_end is negative, never {value}")
    # Only a first version has dimensions as the caller wrote them.
    known = facts.vocabulary(composite)
    if fact == "dim" and known and known.versions[0] > 1 and value < 0:
        hint = f". dim_from_end can be {value}." if "dim_from_end" in known.kinds else ""
        raise ValueError(f"dim is never negative{hint}")


def _require_can_set(name: str, setting: Setting, composite: str) -> None:
    if setting.source is None:
        try:
            setting.made_from(setting.value)
        except facts.UnfitError as error:
            raise ValueError(f"the attribute {name!r:.80}: {error}") from None
    takes_one = (setting.power, setting.plus, setting.range_from) != (None, None, None)
    needs_integer = setting.range_from is not None or "i" in (setting.type or "")
    for fact in setting.facts:
        kind = _kind(composite, fact) or "constant"
        if (
            (setting.needs_numbers and kind in ("string", "dtype"))
            or (takes_one and kind.endswith("[]"))
            or (needs_integer and (kind.startswith("f64") or setting.power))
        ):
            raise ValueError(f"the attribute {name!r:.80} cannot be made so from {fact} ({kind})")


def _operand_names(rule: rules.Rule, known: Vocabulary | None) -> list[str | int]:
    """Of those that it lists. A place stays a place if it does not always mean one operand."""
    operands = known.operands if known and not known.has_lists else []
    optional = [i for i, name in enumerate(operands) if known and name in known.optional]
    is_last_only = optional == [len(operands) - 1]
    fixed = operands if is_last_only or not optional else operands[: optional[0]]
    by_place: dict[str | int, str] = dict(enumerate(fixed))
    return [by_place.get(port.source, port.source) for port in rule.operands or []]


def _require_each_operand_once(rule: rules.Rule, known: Vocabulary | None) -> None:
    names = _operand_names(rule, known)
    if len(set(names)) < len(names):
        twice = next(name for i, name in enumerate(names) if name in names[:i])
        raise ValueError(f"`operands` lists {twice} twice")
    for name in set(rule.constants) & set(names):
        raise ValueError(f"{name} is among both `constants` and `operands`")
    if rule.operands is None or known is None or known.has_lists:
        return
    omitted = [x for x in known.operands if x not in {*known.optional, *names, *rule.moved}]
    if len(omitted) > sum(isinstance(name, int) for name in names):
        raise ValueError(
            f"`operands` omits {omitted[0]}, which every {facts.bare(rule.source)} has. List it, "
            "or if it is a constant, make an attribute from it."
        )


@dataclass
class _Needs:
    """All that decides whether a rule fits a use."""

    values: dict[str, list[Any]] = field(default_factory=dict)
    """Those that each fact may have."""
    others: set[Hashable] = field(default_factory=set)

    def narrow(self, fact: str, values: list[Any]) -> None:
        self.values[fact] = [value for value in values if value in self.values.get(fact, values)]
        if not self.values[fact]:
            raise ValueError(
                f"{fact} cannot be {' or '.join(map(shown, values))} in a use that fits the rest"
            )

    def follow_from(self, other: "_Needs") -> bool:
        return self.others <= other.others and all(
            fact in other.values and all(value in values for value in other.values[fact])
            for fact, values in self.values.items()
        )


def _needs_of(rule: rules.Rule, known: Vocabulary | None) -> _Needs:
    needs = _Needs()
    if rule.versions is not None:
        needs.narrow("the version", rule.versions)
    for operand in known.operands if known else []:
        if known and operand not in known.optional:
            needs.narrow(f"has.{operand}", [True])
    _add_operands(needs, rule, known)
    _add_results(needs, rule, known)

    needs.others |= {frozenset(names) for names in rule.equal}
    needs.others |= {("constant", name) for name in rule.constants}
    for setting in rule.attributes.values():
        if setting.source and "i" in (setting.type or "") and setting.type != "i64":
            needs.others.add(("fits", setting.source, setting.type))
    read = [name for setting in rule.attributes.values() for name in setting.facts]
    for fact in [*read, *rule.when, *(name for names in rule.equal for name in names)]:
        _add_presence(needs, rule, fact, known)
    for fact, given in rule.when.items():
        needs.narrow(fact, _allowed_values(rule.source, fact, given))
    _add_mask_type(needs, known)
    return needs


def _add_presence(needs: _Needs, rule: rules.Rule, fact: str, known: Vocabulary | None) -> None:
    whole, index = facts.indexed(fact)
    group, _, operand = whole.rpartition(".")
    _kind(rule.source, fact)
    is_flag = group in ("has", "reads")
    if known and (not is_flag or rule.when.get(fact) is True):
        _require_in_version(rule, operand)
    if is_flag:
        return
    if known and operand in known.operands and group:
        needs.narrow(f"has.{operand}", [True])
    elif known and known.kinds[whole] == "constant?":
        needs.narrow(f"has.{operand}", [True])
        needs.others.add(("constant", operand))
    elif known is None or known.kinds[whole].endswith("?"):
        needs.others.add(("has", whole))
    if index is not None:
        needs.others.add(("has", fact))


def _require_in_version(rule: rules.Rule, name: str) -> None:
    composite = facts.bare(rule.source)
    first = _native.first_version_with(composite, name)
    if all(version < first for version in rule.versions or []):
        raise ValueError(
            f"{name} comes with version {first} of {composite}, so the rule needs "
            f"from_version = {first}"
        )


def _add_operands(needs: _Needs, rule: rules.Rule, known: Vocabulary | None) -> None:
    names = _operand_names(rule, known)
    if rule.operands is None:
        if facts.bare(rule.source).startswith(facts.ATTENTION):
            needs.narrow("has.hidden", [False])
    elif known is None or any(isinstance(name, int) for name in names):
        needs.others.add(("operands", frozenset(names), frozenset(rule.moved)))
    else:
        for omitted in known.optional - {*names, *rule.moved}:
            needs.narrow(f"has.{omitted}", [False])
    for port, name in zip(rule.operands or [], names, strict=True):
        is_unfilled = port.fill and not adapting.can_fill(rule.source, str(name))
        if isinstance(name, str) and (is_unfilled or isinstance(port.source, int)):
            needs.narrow(f"has.{name}", [True])
        if isinstance(port.permute, list) and port.permute:
            needs.narrow(f"rank.{name}", [len(port.permute)])
        elif port.permute:
            needs.others.add(("channels", name))
        if port.dtype:
            needs.others.add(("indices", name))


def _add_results(needs: _Needs, rule: rules.Rule, known: Vocabulary | None) -> None:
    for port in rule.results or []:
        if known and isinstance(port.source, str):
            _require_in_version(rule, port.source)
        if port.source != 0 and (known is None or port.source != known.results[0]):
            needs.others.add(("result", port.source))
        if port.permute or port.dtype:
            needs.others.add(("result", port.source, str(port.permute), bool(port.dtype)))


def _add_mask_type(needs: _Needs, known: Vocabulary | None) -> None:
    """It says again what ``is_causal`` and ``has.attn_mask`` say."""
    if known is None or "mask_type" not in known.kinds:
        return
    causal, masked = (needs.values.pop(x, [False, True]) for x in ("is_causal", "has.attn_mask"))
    needs.narrow("mask_type", sorted(each + 2 * mask for each in causal for mask in masked))
