"""Telling the C library to reuse a step's memory in the next one."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """By default glibc gives activations back to the system, and each step faults them in anew."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most it allows
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
