"""Runs a module's methods with some of its attributes replaced, and leaves the module as it is."""

from typing import Any


class Twin:
    """A copy would not do, since a parametrized module has none."""

    def __init__(self, module: object, /, **replaced: object) -> None:
        vars(self).update(replaced, _twin_of=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._twin_of, name)
