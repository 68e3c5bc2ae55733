"""Keeps compiled programs on disk for later processes. No fault of the disk stops a program.

An entry is a file named by its key: a digest of the key and the content, and then the content. It
is written under another name and renamed, so readers see all of it or none. The digest also finds
what a power cut leaves, which is why nothing is flushed.
"""

import contextlib
import hashlib
import logging
import os
import re
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from wholeop import _environment

_DEFAULT_LIMIT = 2**30
# The folder may be one that holds other things too. Only these are ever counted or removed.
_OURS = re.compile(r"[0-9a-f]{64}\.program(\.[0-9a-f]{8}\.partial)?")
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 600
# A process looks at what the others have written each time it has itself added this share.
_SWEEP_SHARE = 16


class Entry(NamedTuple):
    last_use: float
    size: int
    path: str


class Cache:
    def __init__(self, folder: Path, limit: int, read_only: bool = False) -> None:
        self.folder = folder.expanduser().absolute()  # The program may change directory.
        self.limit = limit
        self.read_only = read_only
        self._room = 0
        self._has_complained = False

    def read(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            data = path.read_bytes()
        except OSError:
            return None
        content = data[_DIGEST_BYTES:]
        if data[:_DIGEST_BYTES] != _digest(key, content):
            return None
        if not self.read_only:
            with contextlib.suppress(OSError):
                os.utime(path)
        return content

    def write(self, key: str, content: bytes) -> None:
        size = _DIGEST_BYTES + len(content)
        if self.read_only or size > self.limit:
            return
        path = self._path(key)
        draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        try:
            # An entry is machine code that a later process runs.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if size > self._room:
                self._make_room(size)
            self._room -= size
            draft.write_bytes(_digest(key, content) + content)
            draft.replace(path)
        except OSError as error:
            self.complain(f"cannot write to {self.folder}: {error.strerror}")
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def entries(self) -> list[Entry]:
        """With unfinished ones, from the one used longest ago."""
        found = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as files:
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    if _OURS.fullmatch(file.name) and file.is_file():
                        found.append(Entry(file.stat().st_mtime, file.stat().st_size, file.path))
        return sorted(found)

    def complain(self, problem: str) -> None:
        # A warning can be turned into an error.
        if not self._has_complained:
            self._has_complained = True
            logging.getLogger("wholeop").warning(
                "wholeop's compile cache %s. Programs run all the same, but later processes "
                "compile them again. Set WHOLEOP_CACHE_DIR to another folder, or WHOLEOP_CACHE=0.",
                problem,
            )

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.program"

    def _make_room(self, size: int) -> None:
        self._room = max(size, self.limit // _SWEEP_SHARE)
        entries = self.entries()
        excess = sum(entry.size for entry in entries) + self._room - self.limit
        for entry in entries:
            if entry.path.endswith(".partial"):
                is_dropped = time.time() - entry.last_use > _ABANDONED_SECONDS
            else:
                is_dropped = excess > 0
            if is_dropped:
                Path(entry.path).unlink(missing_ok=True)
                excess -= entry.size


def _digest(key: str, content: bytes) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(content)
    return digest.digest()


current: Cache | None = None


def load_environment() -> None:
    global current
    limit = _environment.size("WHOLEOP_CACHE_SIZE", _DEFAULT_LIMIT)
    current = None
    if not _environment.flag("WHOLEOP_CACHE", True):
        return
    base = _environment.text("XDG_CACHE_HOME") or "~/.cache"
    with contextlib.suppress(RuntimeError, OSError):  # There is no home, or no current directory.
        current = Cache(Path(_environment.text("WHOLEOP_CACHE_DIR") or f"{base}/wholeop"), limit)


def use_folder(folder: str | os.PathLike[str], read_only: bool = False) -> None:
    global current
    current = Cache(
        Path(folder), _environment.size("WHOLEOP_CACHE_SIZE", _DEFAULT_LIMIT), read_only
    )
