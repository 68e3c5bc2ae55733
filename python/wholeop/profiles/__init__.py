"""Profiles: rules that give composites the forms that another compiler knows."""

import os
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wholeop._io import stablehlo_files
from wholeop.profiles import adapting, checking, facts, limits, rules
from wholeop.profiles.reporting import Report, RuleOutcome

BUILT_IN = sorted(file.stem for file in Path(__file__).parent.glob("*.toml"))
_LARGEST_FILE = 2**20


@dataclass(frozen=True)
class Profile:
    name: str
    keep: list[str]
    rules: list[rules.Rule]
    limits: limits.Limits
    text: str
    """Of its file."""

    @property
    def stablehlo_version(self) -> str | None:
        """The newest that the consumer reads."""
        return self.limits.version

    @property
    def forbids_64_bit_integers(self) -> bool:
        return bool(self.limits.types & {"i64", "ui64"})

    def require_reads(self, version: str | None) -> None:
        """Raises if the user asks for a target version that is too new for the consumer."""
        if version is not None:
            self.limits.require_reads(version, self.name)

    def apply(self, module: stablehlo_files.Module) -> Report:
        """Changes the module, and raises ModuleError if the consumer could not read the result."""
        module.parsed.upgrade()
        matcher = _Matcher(self)
        kept, decomposed, sources = module.parsed.apply_profile(matcher)
        if self.forbids_64_bit_integers:
            module.parsed.narrow_integers()
        self.limits.enforce(module, self.name, sources)
        # A profile keeps its own targets, so that it can be applied twice.
        present = [*kept, *(each.rule.target for each in matcher.outcomes)]
        unmatched = [k for k in self.keep if not any(checking.is_kept_by(n, k) for n in present)]
        return Report(self.name, matcher.outcomes, kept, decomposed, unmatched)


class _Matcher:
    """The extension calls its methods."""

    def __init__(self, profile: Profile) -> None:
        self._keep = profile.keep
        self.unrolls_loops = "stablehlo.while" in profile.limits.ops
        self.outcomes = [RuleOutcome(rule) for rule in profile.rules]
        self._by_source: dict[str, list[RuleOutcome]] = defaultdict(list)
        for outcome in self.outcomes:
            self._by_source[outcome.rule.source].append(outcome)

    def keeps(self, composite: str) -> bool:
        is_named = any(checking.is_kept_by(composite, pattern) for pattern in self._keep)
        return is_named and not self.knows(composite)

    def knows(self, composite: str) -> bool:
        return composite in self._by_source

    def adapt(self, composite: str, *site: Any) -> adapting.Adaptation | None:
        use, found = facts.Use(composite, *site), None
        for outcome in self._by_source[composite]:
            if found is not None:
                outcome.declined[f"rule {found.rule} came first"] += 1
                continue
            try:
                found = adapting.adapted(use, outcome.rule)
            except facts.UnfitError as reason:
                outcome.declined[str(reason)] += 1
                continue
            outcome.fired += 1
            covered = {*use.unread, *(port.place for port in found.results)}
            outcome.recomputed.update(x for i, x in enumerate(use.result_names) if i not in covered)
        return found


def load(name: str | os.PathLike[str]) -> Profile:
    """A built-in profile by name, or the one in a file."""
    path = Path(__file__).with_name(f"{name}.toml") if name in BUILT_IN else Path(name)
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(
            f"the profile {os.fspath(name)!r} is none of {', '.join(BUILT_IN)}, and as a file: "
            f"{error.strerror}"
        ) from None
    try:
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        text = data.decode(encoding, errors="replace").replace("\r\n", "\n").replace("\r", "\n")
        return _parse(path.stem, text)
    except RecursionError:
        raise ValueError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(name: str, text: str) -> Profile:
    data = tomllib.loads(text)
    rules.require_keys(data, {"keep": list, "rule": list} | limits.KEYS)
    found, checker = [], checking.Checker()
    for number, table in enumerate(data.get("rule", []), 1):
        try:
            found.append(rules.parse(number, table))
            checker.require_can_match(found[-1])
        except ValueError as error:
            raise ValueError(f"rule {number}: {error}") from None
    keep = rules.require_names(data.get("keep", []), "keep")
    taken = {rule.source: rule.number for rule in reversed(found)}
    for pattern in keep:
        try:
            checking.require_kept_matches(pattern, taken)
        except ValueError as error:
            raise ValueError(f"keep: {error}") from None
    return Profile(name, keep, found, limits.parse(data), text)
