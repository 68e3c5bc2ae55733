"""What applying a profile did to a module, and why."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from wholeop.profiles import facts, rules

_MOST_REASONS_SHOWN = 4


@dataclass
class RuleOutcome:
    rule: rules.Rule
    fired: int = 0
    declined: Counter[str] = field(default_factory=Counter)
    """How many uses it did not take, by the reason."""
    recomputed: Counter[str] = field(default_factory=Counter)
    """The results that are read, and that the new composite lacks."""

    def lines(self) -> list[str]:
        source = facts.bare(self.rule.source)
        head = f"rule {self.rule.number}, {source} -> {self.rule.target}: "
        if not self.fired and not self.declined:
            return [f"{head}did not fire: the module has no {source}"]
        reasons = self.declined.most_common()
        details = [f"not for {_uses(n)}: {reason}" for reason, n in reasons[:_MOST_REASONS_SHOWN]]
        if rest := sum(count for _, count in reasons[_MOST_REASONS_SHOWN:]):
            details.append(f"not for {_uses(rest)}, for other reasons")
        if self.recomputed:
            details.append(f"small ops still compute {', '.join(self.recomputed)}")
        verdict = f"fired for {_uses(self.fired)}" if self.fired else "did not fire"
        return [head + verdict, *(f"  {line}" for line in details)]

    def as_json(self) -> dict[str, Any]:
        return {
            "rule": self.rule.number,
            "from": self.rule.source,
            "to": self.rule.target,
            "fired": self.fired,
            "declined": [{"reason": why, "count": n} for why, n in self.declined.most_common()],
            "recomputed": list(self.recomputed),
        }


@dataclass
class Report:
    profile: str
    rules: list[RuleOutcome]
    kept: dict[str, int]
    """How many uses, by the composite's full name. So is ``decomposed``."""
    decomposed: dict[str, int]
    unmatched: list[str]
    """The patterns of ``keep`` that kept nothing."""

    def __str__(self) -> str:
        lines = [line for outcome in self.rules for line in outcome.lines()]
        lines += [f"keep {each}: the module has none" for each in self.unmatched]
        for fate, counts in (("kept", self.kept), ("decomposed", self.decomposed)):
            listed = ", ".join(f"{facts.bare(name)} ({count})" for name, count in counts.items())
            lines.append(f"{fate}: {listed or 'none'}")
        # Names come from the module, which might hold a terminal's escapes.
        lines = [line if line.isprintable() else repr(line)[1:-1] for line in lines]
        return "\n  ".join([f"Profile {self.profile}:", *lines])

    def as_json(self) -> dict[str, Any]:
        return {
            "profile": self.profile,
            "rules": [outcome.as_json() for outcome in self.rules],
            "kept": self.kept,
            "decomposed": self.decomposed,
            "unmatched_keep": self.unmatched,
        }


def _uses(count: int) -> str:
    return f"{count} use{'s' * (count != 1)}"
