"""Let glibc reuse freed memory, and give it back only when holes would raise the peak.

A page that was given back costs a fault on its next use: in a virtual machine, seconds for each GB.
"""

import ctypes
import platform

import psutil

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From malloc.h.


def slack(in_use: int) -> int:
    """The bytes of freed memory that may stay resident."""
    return max(256 * 2**20, in_use // 6)


class Heap:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._most_in_use = 0

    def keep_freed(self) -> None:
        """Stop glibc from unmapping a pass's activations as soon as they are freed."""
        if self._libc:
            self._libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
            self._libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)  # The most that it takes.

    def trim_if_grown(self) -> None:
        if self._libc and _resident() > self._most_in_use + slack(self._most_in_use):
            self.trim()

    def trim(self) -> None:
        if self._libc:
            self._libc.malloc_trim(0)
            self._most_in_use = max(self._most_in_use, _resident())


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


heap = Heap()
