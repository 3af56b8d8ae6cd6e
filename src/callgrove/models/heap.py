"""Give freed memory back to the system. glibc keeps it, in holes that later tensors do not fit."""

import ctypes
import platform

import psutil

_SLACK = 256 * 2**20


class HeapTrimmer:
    """Trims only after the process has grown, since the next use of a page costs a fault."""

    def __init__(self) -> None:
        self._trim = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None
        self._least = 0

    def __call__(self) -> None:
        if self._trim is None:
            return
        if (resident := _resident()) > self._least + _SLACK:
            self._trim(0)
            self._least = _resident()
        else:
            self._least = min(self._least, resident)


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


trim_heap = HeapTrimmer()
