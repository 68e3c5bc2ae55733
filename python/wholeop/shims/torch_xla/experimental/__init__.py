"""Stands for ``torch_xla.experimental``.

In eager mode a script need not sync. That is always so here, so the mode changes nothing.
"""

import contextlib
from collections.abc import Iterator

from .. import _missing

_is_eager = False


def eager_mode(enable: bool) -> None:
    global _is_eager
    _is_eager = enable


def is_eager_mode() -> bool:
    return _is_eager


@contextlib.contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    before = _is_eager
    eager_mode(enable)
    try:
        yield before
    finally:
        eager_mode(before)


_missing.explain(__name__)
