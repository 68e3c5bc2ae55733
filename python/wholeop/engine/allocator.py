"""Tunes the C library's allocator, for the whole process. Without glibc, nothing changes."""

import ctypes
import mmap
import os
import platform
import resource
from pathlib import Path

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_MOST_RESERVED = 32 * 2**30


def keep_freed_memory(huge_pages: bool = True) -> None:
    """Makes malloc reuse large blocks instead of returning them to the system.

    XLA allocates a step's temporaries anew on each run, and would otherwise fault in every page of
    them each time.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    if huge_pages and _is_address_space_free():
        _grow_heap_with_huge_pages(libc)


def release_gaps() -> None:
    """Gives back the pages of freed blocks, but keeps the end of the heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(2 * _MOST_RESERVED))


def _is_address_space_free() -> bool:
    """Whether memory that is never touched counts against no limit."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    try:
        is_strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False
    return not is_strict and all(limit == resource.RLIM_INFINITY for limit in limits)


def _grow_heap_with_huge_pages(libc: ctypes.CDLL) -> None:
    """With small pages, each row of a matrix misses the TLB.

    The advice holds only for addresses that exist, so the heap is first grown by a block that is
    freed untouched. Later allocations are cut from that.
    """
    size = min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2, _MOST_RESERVED)
    libc.malloc.restype = ctypes.c_void_p
    if block := libc.malloc(ctypes.c_size_t(size)):
        start = ctypes.c_void_p(block - block % mmap.PAGESIZE)
        libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(block))
