"""Resolves a selection, such as ``"gelu,*_norm,-batch_norm"``, to the names of composites."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase

from wholeop import _decompositions, _environment

Selection = bool | int | str | Iterable[str]

_CATALOGUE = _decompositions.complete_catalogue()
# With ``mm``, which is never a composite, but has a kernel that the options must be able to name.
COMPOSITES = frozenset(name for name, entry in _CATALOGUE.items() if entry["selectable"])
_LONGEST_TERM = 200


def resolve(selection: Selection, source: str) -> frozenset[str]:
    """Applies the terms from left to right. ``source`` names the option or variable in errors."""
    if isinstance(selection, int):
        if selection not in (0, 1):
            raise ValueError(f"{source} must be 0, 1 or a selection of ops, not {selection}")
        return COMPOSITES if selection else frozenset()
    if isinstance(selection, str) and (everything := _environment.truth(selection)) is not None:
        return resolve(everything, source)

    terms = _terms(selection, source)
    names = set(COMPOSITES if terms and terms[0].startswith("-") else ())
    for term in terms:
        if term.startswith("-"):
            names -= _matches(term[1:].strip(), source)
        else:
            names |= _matches(term, source)
    return frozenset(names)


def _terms(selection: object, source: str) -> list[str]:
    if isinstance(selection, str):
        return [term.strip() for term in selection.split(",") if term.strip()]
    if isinstance(selection, Iterable):
        return [term for part in selection for term in _terms(part, source)]
    raise TypeError(f"{source} must be True, False or a selection of ops, not {selection!r}")


def _matches(term: str, source: str) -> set[str]:
    if len(term) > _LONGEST_TERM:
        raise ValueError(f"{source}: an op name has at most {_LONGEST_TERM} characters")
    pattern = term.removeprefix("composite.")
    found = {
        name
        for name in COMPOSITES
        if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + "_backward")
    }
    if found:
        return found
    if pattern in _CATALOGUE:
        raise ValueError(f"{source}: {term!r} is always plain StableHLO, never a composite")
    (nearest,) = difflib.get_close_matches(pattern.lower(), sorted(COMPOSITES), n=1, cutoff=0)
    raise ValueError(
        f"{source}: no composite is named {term!r}. Did you mean {nearest!r}? "
        "`wholeop ops` lists them all."
    )
