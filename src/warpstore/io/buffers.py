"""Buffers for O_DIRECT reads and writes.

A fork makes private pages copy-on-write, so a direct read in flight could land in the child's copy.
These pages are therefore wiped on fork: the child sees zeros at their addresses.
"""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20
_MADV_WIPEONFORK = 18  # Linux 4.14. MADV_DONTFORK would leave the child dangling pointers


def page_aligned(nbytes: int) -> NDArray[np.uint8]:
    """Allocate zeroed pages, which take no memory until they are written."""
    return _mapped(nbytes, _MADV_WIPEONFORK)


def contiguous(nbytes: int) -> NDArray[np.uint8]:
    """Allocate zeroed memory, in huge pages if possible: contiguous memory speeds up disk I/O."""
    whole = _mapped(nbytes + 2 * _HUGE_PAGE, _MADV_WIPEONFORK, mmap.MADV_HUGEPAGE)
    return whole[-whole.ctypes.data % _HUGE_PAGE :][:nbytes]


def _mapped(nbytes: int, *advice: int) -> NDArray[np.uint8]:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    for each in advice:
        with contextlib.suppress(OSError):
            mapping.madvise(each)
    return np.frombuffer(mapping, np.uint8)
