"""Tells the user's Python frames from wholeop's own."""

import sys
import sysconfig
from pathlib import Path
from types import FrameType

import torch

from wholeop._frames import untraced

_OURS = (f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/")
_LIBRARIES = (*_OURS, "<frozen", "<eval_with_key>", sysconfig.get_path("stdlib"))


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def _is_librarys(frame: FrameType) -> bool:
    """A dataclass's methods have no file, and go by that of their module."""
    file = frame.f_code.co_filename
    file = str(frame.f_globals.get("__file__")) if file == "<string>" else file
    return file.startswith(_LIBRARIES) or "/site-packages/" in file or "/dist-packages/" in file


@untraced.hidden
def user_line() -> str:
    """The innermost line outside installed libraries, or failing that outside torch and wholeop."""
    for is_skipped in (_is_librarys, _is_ours):
        frame: FrameType | None = sys._getframe()
        while frame is not None and is_skipped(frame):
            frame = frame.f_back
        if frame is not None:
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            return place.encode(errors="backslashreplace").decode()
    return ""
