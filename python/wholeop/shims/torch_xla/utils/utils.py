"""Stands for ``torch_xla.utils.utils``."""

import os
from collections.abc import Callable
from typing import Any

from .. import _missing


class SampleGenerator:
    """Gives the same batch ``sample_count`` times, anew in each loop."""

    def __init__(self, data: Any, sample_count: int) -> None:
        self._data = data
        self._count = self._left = sample_count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "SampleGenerator":
        return SampleGenerator(self._data, self._count)

    def __next__(self) -> Any:
        if self._left <= 0:
            raise StopIteration
        self._left -= 1
        return self._data

    next = __next__


def getenv_as(name: str, type: Callable[[str], Any], defval: Any = None) -> Any:
    if name not in os.environ:
        return defval
    return bool(int(os.environ[name])) if type is bool else type(os.environ[name])


def check_env_flag(name: str, default: str = "") -> bool:
    text = os.environ.get(name, default)
    return int(text) > 0 if text.isdecimal() else text == "true"


_missing.explain(__name__)
