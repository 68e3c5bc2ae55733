"""What a profile's consumer cannot read: later versions of StableHLO, and some ops and types."""

import itertools
import re
from dataclasses import dataclass
from typing import Any

from wholeop import engine
from wholeop._io import stablehlo_files
from wholeop.profiles import facts, rules

KEYS = {"stablehlo_version": str, "forbidden_ops": list, "forbidden_types": list}
_FIRST_WITH_COMPOSITES = "0.19.0"
_MOST_ALIASES = 8
_ELEMENT = re.compile(r"tensor<(?:[\d?]+x)*(complex<\w+>|\w+)")
_ALIAS = re.compile(r"#loc\d*")
_PLACE = re.compile(r'"((?:[^"\\]|\\.)*)"(?::(\d+))?')


@dataclass(frozen=True)
class Limits:
    version: str | None
    ops: frozenset[str]
    types: frozenset[str]

    def require_reads(self, version: str, profile: str) -> None:
        if self.version is not None and _numbers(version) > _numbers(self.version):
            raise ValueError(
                f"the target version {version} is too new: the consumer of the profile {profile} "
                f"reads StableHLO up to {self.version}"
            )

    def enforce(
        self, module: stablehlo_files.Module, profile: str, sources: dict[int, str]
    ) -> None:
        """``sources`` has the composite behind each origin."""
        problems = self._forbidden(module, sources) if self.ops or self.types else []
        if problems:
            raise stablehlo_files.ModuleError(
                "\n  ".join(
                    [f"{module.name}: it has what the profile {profile} forbids:", *problems]
                )
            )
        if self.version and _numbers(needed := module.oldest_version()) > _numbers(self.version):
            cause = ""
            try:
                module.artifact(self.version)
            except stablehlo_files.ModuleError as error:
                cause = f" ({str(error).removeprefix(f'{module.name}: ')})"
            raise stablehlo_files.ModuleError(
                f"{module.name}: it needs StableHLO {needed}, and the consumer of the profile "
                f"{profile} reads up to {self.version}{cause}. Leave out what is newer, or raise "
                "`stablehlo_version` if the consumer reads more."
            )

    def _forbidden(self, module: stablehlo_files.Module, sources: dict[int, str]) -> list[str]:
        ops, types = module.parsed.ops_and_types()
        found = {f"the op {op}": (origin, at) for op, origin, at in ops if op in self.ops}
        for text, origin, at in sorted(types, key=lambda each: each[1]):
            for element in self.types.intersection(_ELEMENT.findall(text)):
                found.setdefault(f"the type {element}", (origin, at))
        text = module.parsed.text() if found and module.has_locations else ""
        aliases = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))
        return [
            _problem(what, sources.get(origin), origin == 0, _place(location, aliases))
            for what, (origin, location) in found.items()
        ]


def parse(data: dict[str, Any]) -> Limits:
    version = data.get("stablehlo_version")
    if version is not None and not (
        re.fullmatch(r"(\d{1,4}\.){2}\d{1,4}", version, re.ASCII)
        and _numbers(version) >= _numbers(_FIRST_WITH_COMPOSITES)
    ):
        raise ValueError(
            f'stablehlo_version must be like "1.13.1", and at least {_FIRST_WITH_COMPOSITES}, '
            f"not {version!r:.80}"
        )
    ops = rules.require_names(data.get("forbidden_ops", []), "forbidden_ops")
    ops = [name if "." in name else f"stablehlo.{name}" for name in ops]
    for name in ops:
        if name.startswith(facts.PREFIX):
            raise ValueError(f"{name!r:.80} is no op. A composite stays only if `keep` names it.")
        if name.startswith("stablehlo."):
            rules.require_among(name, engine.mlir_tools().op_names(), "op")
    types = rules.require_names(data.get("forbidden_types", []), "forbidden_types")
    for name in types:
        if not facts.ELEMENT_TYPE.fullmatch(name):
            raise ValueError(f'{name!r:.80} is no element type of MLIR, such as "f64" or "ui8"')
    return Limits(version, frozenset(ops), frozenset(types))


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def _place(location: str, aliases: dict[str, str]) -> str:
    """Such as ``mlp/gelu#3, train.py:41``."""
    pending, parts = [location], []
    for text in itertools.islice(pending, _MOST_ALIASES):
        parts += [f"{name}:{line}" if line else name for name, line in _PLACE.findall(text)]
        pending += [aliases.get(alias, "") for alias in _ALIAS.findall(_PLACE.sub("", text))]
    return ", ".join(parts)[:400]


def _problem(what: str, composite: str | None, is_argument: bool, place: str) -> str:
    at = f", at {place}" if place else ""
    if is_argument:
        return f"{what}, in an argument{at}. Give the step inputs of another type."
    if composite is None:
        return f"{what}{at}. Write that part of the step without it."
    if what.startswith("the type"):
        return f"{what}, from {composite}{at}. Use another type there, or a rule that avoids it."
    return (
        f"{what}, from the decomposition of {composite}{at}. Give that composite a rule or a "
        "`keep`, or write the step without it."
    )
