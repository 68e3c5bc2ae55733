"""Makes a module that holds other modules act as one.

Each has symbols of its own, so each is parsed alone, and leaves a numbered stub in its parent.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from wholeop import _native

DEEPEST = 32
# As MLIR prints the generic form, where a region ends at the indent of its op.
_OPENING = re.compile(r'\n( +)("builtin\.module"\(\).*) \(\{(?=\n)')
_STUB = re.compile(r'"builtin\.module"\(\)(?: <.*>)? \{"stub" = (\d+)\} : \(\) -> \(\)')
# Every module numbers its ops from zero.
_ORIGINS_EACH = 2**32


def parse(generic: str) -> _native.Module:
    """Raises BadModule."""
    if not _OPENING.search(generic):
        return _native.Module(generic)
    _native.require_within_limits(generic)
    texts: list[str] = []
    outer = _with_stubs(generic, texts, 1)
    nest = _Nest(outer, [_native.Module(text) for text in texts])
    if nest.inlined_bytes + sum(x.inlined_bytes for x in nest.inner) > 2 * _native.LARGEST_TEXT:
        raise _native.BadModule("with its composites inlined it would be larger than 512 MiB")
    return nest


def _with_stubs(text: str, taken: list[str], depth: int) -> str:
    """Moves the modules in ``text`` to ``taken``."""
    kept, position = [], 0
    while opening := _OPENING.search(text, position):
        if depth > DEEPEST:
            raise _native.BadModule(f"modules are nested more than {DEEPEST} deep")
        closing = re.compile(rf"\n{opening[1]}\}}\).*").search(text, opening.end())
        if closing is None:
            raise _native.BadModule("a nested module has no end")
        taken.append(_with_stubs(text[opening.start(2) : closing.end()], taken, depth + 1))
        # The stub keeps the module's name, which no new function may take.
        stub = f'{opening[2]} {{"stub" = {len(taken) - 1}}} : () -> ()'
        kept += [text[position : opening.start(2)], stub]
        position = closing.end()
    return "".join(kept) + text[position:]


class _Nest(_native.Module):
    """The outermost module. What concerns ``main`` is for that one, and all else for every one."""

    def __init__(self, text: str, inner: list[_native.Module]) -> None:
        super().__init__(text)
        self.inner = inner

    def _each(self, method: str, *arguments: object) -> Iterator[Any]:
        for module in (self, *self.inner):
            yield getattr(_native.Module, method)(module, *arguments)

    def _change(self, method: str, *arguments: object) -> None:
        list(self._each(method, *arguments))

    def copy(self) -> _native.Module:
        return _Nest(super().text(), [module.copy() for module in self.inner])

    def text(self) -> str:
        def filled(text: str) -> str:
            return _STUB.sub(lambda stub: filled(self.inner[int(stub[1])].text()), text)

        return filled(super().text())

    def bare_names(self) -> set[str]:
        return set().union(*self._each("bare_names"))

    def op_names(self) -> set[str]:
        return set().union(*self._each("op_names"))

    def composites(self) -> list[Any]:
        return [each for found in self._each("composites") for each in found]

    def uses(self) -> list[Any]:
        return [each for found in self._each("uses") for each in found]

    def decompose(self, names: set[str]) -> None:
        self._change("decompose", names)

    def select_kernels(self, names: set[str], platform: str) -> None:
        self._change("select_kernels", names, platform)

    def upgrade(self) -> None:
        self._change("upgrade")

    def narrow_integers(self) -> None:
        self._change("narrow_integers")

    def drop_shardings(self) -> None:
        self._change("drop_shardings")

    def apply_profile(
        self, profile: object
    ) -> tuple[dict[str, int], dict[str, int], dict[int, str]]:
        kept: Counter[str] = Counter()
        decomposed: Counter[str] = Counter()
        sources: dict[int, str] = {}
        for number, found in enumerate(self._each("apply_profile", profile)):
            kept.update(found[0])
            decomposed.update(found[1])
            sources |= {number * _ORIGINS_EACH + origin: name for origin, name in found[2].items()}
        return kept, decomposed, sources

    def ops_and_types(self) -> tuple[list[tuple[str, int, str]], ...]:
        """Each text with the origin and location of its first use in any module."""
        tallies: tuple[dict[str, tuple[str, int, str]], ...] = {}, {}
        for number, found in enumerate(self._each("ops_and_types")):
            for tally, rows in zip(tallies, found, strict=True):
                for text, origin, location in rows:
                    tally.setdefault(text, (text, number * _ORIGINS_EACH + origin, location))
        return tuple(list(tally.values()) for tally in tallies)
