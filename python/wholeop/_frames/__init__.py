"""Tells the user's Python frames from wholeop's own."""

import functools
import sys
import sysconfig
from pathlib import Path
from types import FrameType

import torch

from wholeop._frames import untraced

_OURS = (f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/")
_LIBRARIES = ("<frozen", "<eval_with_key>", sysconfig.get_path("stdlib"))


@functools.lru_cache(4096)
def _distance(file: str) -> int:
    """0 for the user's files, 1 for those of installed libraries, and 2 for torch's and ours."""
    if file.startswith(_OURS):
        return 2
    return int(
        file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file
    )


@untraced.hidden
def user_line() -> str:
    """The innermost line outside installed libraries, or failing that outside torch and wholeop."""
    frame: FrameType | None = sys._getframe()
    nearest, least = None, 2
    while frame is not None and least > 0:
        file = frame.f_code.co_filename
        if file == "<string>":  # A dataclass's methods go by the file of their module.
            distance = min(_distance(str(frame.f_globals.get("__file__"))), 1)
        else:
            distance = _distance(file)
        if distance < least:
            nearest, least = frame, distance
        frame = frame.f_back
    if nearest is None:
        return ""
    place = f"{nearest.f_code.co_filename}:{nearest.f_lineno}"
    return place.encode(errors="backslashreplace").decode()
