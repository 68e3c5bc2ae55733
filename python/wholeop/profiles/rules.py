"""Reads the rules of a profile's file. docs/reference/profiles.md has the format."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from wholeop._catalogue import encoding, naming, selecting
from wholeop.profiles import facts
from wholeop.profiles.settings import NUMBER_TYPES, Setting

_INDEX_TYPES = ("i32", "ui32", "i64")


@dataclass(frozen=True)
class Port:
    """An operand or a result, by name or by place."""

    source: str | int
    fill: bool = False
    permute: list[int] | str | None = None
    flatten: str | None = None
    rank: int = 0
    dtype: str | None = None
    copies: int = 0


@dataclass(frozen=True)
class Rule:
    number: int
    source: str
    target: str
    version: int
    source_version: int | None
    when: dict[str, Any]
    equal: list[list[str]]
    constants: list[str]
    operands: list[Port] | None
    results: list[Port] | None
    attributes: dict[str, Setting]

    @property
    def versions(self) -> list[int] | None:
        """Those that it fits, or None for all. A later one has attributes that it might drop."""
        if self.source_version is not None:
            return [self.source_version]
        known = facts.vocabulary(self.source)
        return known.plain_versions if known else None

    @property
    def moved(self) -> list[str]:
        """An operand among these must be a constant, and `operands` need not list it."""
        return [*self.constants, *(name for s in self.attributes.values() for name in s.facts)]


def full_name(name: str) -> str:
    is_foreign = selecting.is_users(name) and not name.startswith(facts.PREFIX)
    return name if is_foreign else facts.PREFIX + facts.bare(name)


def parse(number: int, table: Any) -> Rule:
    kinds: dict[str, Any] = {"from": str, "to": str, "version": int, "from_version": int}
    kinds |= {"when": dict, "equal": list, "constants": list}
    require_keys(table, kinds | {"attributes": dict, "operands": list, "results": list})
    if "from" not in table or not naming.NAME.fullmatch(table.get("to", "")):
        raise ValueError('it needs `from`, and `to` with a namespace, as in to = "acme.gelu"')
    if not all(0 <= table.get(key, 1) < 2**31 for key in ("version", "from_version")):
        raise ValueError("version is out of range")
    if table.get("results") == []:
        raise ValueError("it needs at least one result")
    equal = table.get("equal", [])
    if not all(isinstance(names, list) and len(names) > 1 for names in equal):
        raise ValueError('equal must hold lists of facts, as in [["shape.key", "shape.value"]]')
    return Rule(
        number,
        full_name(table["from"]),
        table["to"],
        table.get("version", 1),
        table.get("from_version"),
        _conditions(table.get("when", {})),
        [require_names(names, "each list of equal") for names in equal],
        require_names(table.get("constants", []), "constants"),
        [_port(each) for each in table["operands"]] if "operands" in table else None,
        [_port(each) for each in table["results"]] if "results" in table else None,
        {name: _setting(name, each) for name, each in table.get("attributes", {}).items()},
    )


def _conditions(table: dict[str, Any]) -> dict[str, Any]:
    when: dict[str, Any] = {}
    for key, value in table.items():
        is_group = key in facts.GROUPS and isinstance(value, dict)
        when |= (
            {f"{key}.{name}": each for name, each in value.items()} if is_group else {key: value}
        )
    for key, value in when.items():
        _encoded(key, value)
    return when


def _port(given: Any) -> Port:
    table = given if isinstance(given, dict) else {"from": given}
    kinds = {"from": str | int, "fill": bool, "permute": list | str, "flatten": str}
    require_keys(table, kinds | {"rank": int, "dtype": str, "copies": int})
    if "from" not in table:
        raise ValueError("an operand or a result needs `from`")
    port = Port(table["from"], **{key: value for key, value in table.items() if key != "from"})
    if isinstance(port.source, int) and port.source < 0:
        raise ValueError(f"places count from 0, so there is no {port.source}")
    if isinstance(port.permute, list):
        if sorted(each for each in port.permute if type(each) is int) != [
            *range(len(port.permute))
        ]:
            raise ValueError(f"permute must have each of its places once, not {port.permute}")
    elif port.permute:
        require_among(port.permute, ["channels_last"], "layout")
    if port.flatten:
        require_among(port.flatten, ["all", "leading"], "way to flatten")
    if port.dtype:
        require_among(port.dtype, _INDEX_TYPES, "dtype for indices")
    if not (0 <= port.copies <= 1024 and 0 <= port.rank <= 64):
        raise ValueError("copies is at most 1024, and rank at most 64")
    return port


def _setting(name: str, given: Any) -> Setting:
    table = given if isinstance(given, dict) else {"value": given}
    steps = {"power": str, "plus": int | float, "range_from": int, "type": str, "dense": bool}
    require_keys(table, {"from": str, "value": object} | steps)
    if ("from" in table) == ("value" in table):
        raise ValueError(f"the attribute {name!r} needs either `from` or `value`")
    for key, needed in (("power", "from"), ("dense", "type")):
        if key in table and needed not in table:
            raise ValueError(f"the attribute {name!r} has `{key}`, so it needs `{needed}`")
    if "type" in table:
        require_among(table["type"], NUMBER_TYPES, "type")
    _encoded(name, [table.get("plus"), table.get("range_from")])
    value = _encoded(name, table.get("value"))
    return Setting(table.get("from"), value, **{key: table[key] for key in steps if key in table})


def _encoded(name: str, value: Any) -> Any:
    encoder = encoding.Encoder()
    try:
        encoder.key(name)
        return encoder.encode(value)
    except encoding.UnencodableError as error:
        raise ValueError(f"{name!r:.80} {error}") from None


def require_names(given: list[Any], what: str) -> list[str]:
    if not all(isinstance(name, str) for name in given):
        raise ValueError(f"{what} must be a list of names")
    return given


def require_keys(table: Any, kinds: dict[str, Any]) -> None:
    if not isinstance(table, dict):
        raise ValueError(f"expected a table, not {table!r:.80}")
    for key, value in table.items():
        require_among(key, kinds, "key")
        is_misplaced_flag = isinstance(value, bool) and kinds[key] not in (bool, object)
        if is_misplaced_flag or not isinstance(value, kinds[key]):
            raise ValueError(f"{key} cannot be {value!r:.80}")


def require_among(name: str, names: Collection[str], what: str) -> None:
    if name not in names:
        nearest = difflib.get_close_matches(name[:200], sorted(names), n=1, cutoff=0)
        raise ValueError(f"{name!r:.80} is no {what}. Did you mean {next(iter(nearest), '')!r}?")
