"""Reads environment variables. An empty value counts as unset."""

import os
import re

_TRUTH = {"1": True, "true": True, "0": False, "false": False}


def text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def truth(word: str) -> bool | None:
    """What ``word`` says, if it is one of 0, 1, false and true."""
    return _TRUTH.get(word.strip().lower())


def flag(name: str, default: bool) -> bool:
    value = text(name)
    if value is None:
        return default
    meaning = truth(value)
    if meaning is None:
        raise ValueError(f"{name} must be 0 or 1, not {value!r}")
    return meaning


def count(name: str, most: int) -> int | None:
    value = text(name)
    if value is None:
        return None
    if not re.fullmatch(r"\d{1,9}", value, re.ASCII) or not 1 <= int(value) <= most:
        raise ValueError(f"{name} must be a number from 1 to {most}, not {value!r:.80}")
    return int(value)


def size(name: str, default: int) -> int:
    """In bytes. The units are powers of 1024."""
    value = text(name)
    if value is None:
        return default
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])i?)?B?", value, re.ASCII | re.I)
    if found is None:
        raise ValueError(f"{name} must be a size such as 500M or 2G, not {value!r}")
    return int(float(found[1]) * 1024 ** " KMGT".index((found[2] or " ").upper()))
