"""Telling the C library and Python's collector which memory to leave alone during a run."""

import contextlib
import ctypes
import gc
import os
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_USUAL_MMAP_MAX = 65_536


@contextlib.contextmanager
def keeping_freed_memory(large_blocks: bool = True) -> Iterator[None]:
    """By default glibc gives activations back to the system, and each step faults them in anew.

    Keeping the large ones raises the peak. Whoever sets MALLOC_TRIM_THRESHOLD_ keeps their choice.
    """
    if platform.libc_ver()[0] != "glibc" or "MALLOC_TRIM_THRESHOLD_" in os.environ:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most it allows
    libc.mallopt(_M_MMAP_MAX, 0 if large_blocks else _USUAL_MMAP_MAX)
    libc.mallopt(_M_TRIM_THRESHOLD, -1 if large_blocks else 1 << 30)
    try:
        yield
    finally:  # to where glibc's own adjustment ends
        libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.malloc_trim(0)


@contextlib.contextmanager
def freezing_live_objects() -> Iterator[None]:
    """A full collection writes to each object, and so copies the pages that workers share."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
