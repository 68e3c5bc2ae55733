"""What the common composites mean, from the text beside each one's entry in the catalogue."""

import functools
import re
from dataclasses import dataclass, field

from wholeop._catalogue.selecting import CATALOGUE

_TERM = re.compile(r"(-> )?(\w+(?:, \w+)*): (.+)")


@dataclass
class Specification:
    meaning: str = ""
    formula: str = ""
    """Python, in the vocabulary that the page explains. The tests run it."""
    terms: dict[str, str] = field(default_factory=dict)
    """What each operand and attribute is."""
    results: dict[str, str] = field(default_factory=dict)
    constraints: list[str] = field(default_factory=list)
    forward: str | None = None
    """For a gradient, the composite that has its other terms."""


def names() -> list[str]:
    return [name for name, entry in CATALOGUE.items() if entry["specification"]]


@functools.cache
def of(name: str) -> Specification | None:
    text = CATALOGUE[name]["specification"].strip()
    if not text:
        return None
    forward = name.removesuffix("_backward")
    made = Specification(forward=forward if forward != name and forward in names() else None)
    for paragraph in text.split("\n\n"):
        terms = [_TERM.fullmatch(line) for line in paragraph.splitlines()]
        if all(terms):
            for is_result, listed, meaning in (term.groups() for term in terms if term):
                table = made.results if is_result else made.terms
                table.update(dict.fromkeys(listed.split(", "), meaning))
        elif paragraph.endswith("."):
            made.meaning = paragraph
        elif made.formula:
            made.constraints = paragraph.splitlines()
        else:
            made.formula = paragraph
    made.meaning = made.meaning or f"The gradient of `{forward}`."
    return made


def result_names(name: str) -> list[str]:
    """The names of the results, for an entry that has none of its own."""
    found = of(name)
    return [] if found is None else list(found.results) or ["grad_input"]
