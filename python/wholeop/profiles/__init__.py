"""Profiles: rules that give composites the forms that another compiler knows."""

import os
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from wholeop.profiles import adapting, rules

BUILT_IN = sorted(file.stem for file in Path(__file__).parent.glob("*.toml"))
_LARGEST_FILE = 2**20


@dataclass(frozen=True)
class Profile:
    """The extension calls its methods."""

    name: str
    keep: list[str]
    rules: list[rules.Rule]

    def keeps(self, composite: str) -> bool:
        return not self.knows(composite) and any(fnmatchcase(composite, k) for k in self.keep)

    def knows(self, composite: str) -> bool:
        return any(rule.source == composite for rule in self.rules)

    def adapt(self, composite: str, *signature: Any) -> adapting.Adaptation | None:
        use = adapting.Use(composite, *signature)
        found = (use.adapted(rule) for rule in self.rules if rule.source == composite)
        return next(filter(None, found), None)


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
        return Profile(path.stem, *rules.parse(tomllib.loads(text)))
    except RecursionError:
        raise ValueError(f"{path}: it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
