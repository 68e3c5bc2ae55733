"""Tells the user's Python frames from wholeop's own."""

import sysconfig
from pathlib import Path

import torch

from wholeop import _native
from wholeop._frames import untraced

_OURS = (f"{Path(__file__).parents[1]}/", f"{Path(torch.__file__).parent}/")
_LIBRARIES = ("<frozen", "<eval_with_key>", sysconfig.get_path("stdlib"))


@untraced.hidden
def distance(file: str) -> int:
    """0 for the user's files, 1 for those of installed libraries, and 2 for torch's and ours."""
    if file.startswith(_OURS):
        return 2
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return int(is_installed or file.startswith(_LIBRARIES))


@untraced.hidden
def user_line() -> str:
    """The innermost line outside installed libraries, or failing that outside torch and wholeop."""
    return _native.user_line()
