"""Memory for direct reads and writes."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

_HUGE_PAGE = 2 << 20


def contiguous(nbytes: int) -> NDArray[np.uint8]:
    """Zeros, in huge pages if there are any: a disk takes a long run faster than many pages.

    They take no memory until they are written.
    """
    mapping = mmap.mmap(-1, nbytes + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE :][:nbytes]
