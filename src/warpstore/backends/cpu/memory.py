"""The memory that kernels may address. A device address is a host address."""

import contextlib
import ctypes
import mmap
from typing import NamedTuple

from warpstore.errors import CapacityError
from warpstore.limits import memory_and_swap
from warpstore.sizes import format_size

ALIGNMENT = 256
# Below this a mapping of its own would waste more than it saves.
_MAPPING_THRESHOLD = 64 << 10
_ALWAYS_FITS = 64 << 20


class Bytes:
    """Zeroed, aligned bytes, followed by some that belong to nothing. Large ones are lazy."""

    def __init__(self, nbytes: int, alignment: int = ALIGNMENT, *, sparse: bool = False) -> None:
        # A host that overcommits grants any mapping, and kills the process once it is used.
        if not sparse and nbytes > _ALWAYS_FITS and nbytes > (most := memory_and_swap()):
            raise CapacityError(
                f"the cpu device cannot allocate {nbytes} bytes: "
                f"the host has {format_size(most)} of memory and swap"
            )
        total = nbytes + alignment + ALIGNMENT
        self._storage: mmap.mmap | bytearray
        try:
            self._storage = _map(total, sparse) if total >= _MAPPING_THRESHOLD else bytearray(total)
        except (OSError, OverflowError, MemoryError) as error:
            raise CapacityError(f"the cpu device cannot allocate {nbytes} bytes") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._storage))
        self.address = start + -start % alignment
        self.nbytes = nbytes


def _map(nbytes: int, sparse: bool) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if sparse and hasattr(mmap, "MADV_NOHUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_NOHUGEPAGE)
    return mapping


class Region(NamedTuple):
    address: int
    nbytes: int
    owner: object
    writable: bool = True
    # Whether a host thread is expected to write it while a kernel runs.
    host_visible: bool = False
    name: str = ""

    @property
    def span(self) -> tuple[int, int]:
        return self.address, self.address + self.nbytes
