"""The memory in which a gather puts its misses in order. The device side is miss_list.cuh."""

import itertools
import struct
import threading
import weakref

from warpstore.backends.protocol import Memory
from warpstore.errors import CapacityError
from warpstore.runtime.queue import Queue

_MISS_LIST = struct.Struct("<6Q4I")
NONE = bytes(_MISS_LIST.size)
MOST_CHUNKS = 2**32 - 2

_BUCKET_BITS = 11
_COUNT_BYTES = (8 << _BUCKET_BITS) + 16
_MOST_CELLS, _MOST_STAGED_BYTES = 1 << 19, 64 << 20


class Scratch:
    """A list's memory. A weak reference to the Memory itself would live on while that is freed."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory


# A thread's gathers on one stream run in turn, so each reuses the last one's list while a launch
# still holds that. Otherwise every gather that is queued would have its own.
_reusable = weakref.WeakValueDictionary[tuple[Queue, threading.Thread], Scratch]()


class MissList:
    """The layout of a list for `chunks`, whose offsets are below `nbytes`.

    It has staging for rows of `kept_bytes`, or none if that is zero.
    """

    def __init__(self, chunks: int, nbytes: int, kept_bytes: int) -> None:
        cells = min(1 << (2 * chunks - 1).bit_length(), _MOST_CELLS)
        staged = min(chunks, _MOST_STAGED_BYTES // kept_bytes) if kept_bytes else 0
        sizes = _COUNT_BYTES, 8 * cells, 8 * cells, 16 * chunks, 4 * chunks, staged * kept_bytes
        *self._starts, self._nbytes = itertools.accumulate((n + -n % 256 for n in sizes), initial=0)
        self._numbers = staged, chunks, cells - 1, _bucket_shift(nbytes)

    def allocate(self, queue: Queue) -> Scratch | None:
        """Return memory for the list, or None if there is no room."""
        last = None if queue.is_capturing else _reusable.pop(_user(queue), None)
        if last and last.memory.nbytes >= self._nbytes:
            return last
        try:
            return Scratch(queue.allocate(self._nbytes))
        except CapacityError:
            return None

    def clear(self, queue: Queue, scratch: Scratch) -> bytes:
        """Start emptying the list, and return it as kernels take it."""
        address = scratch.memory.address
        counts, keys, firsts, misses, order, staging = (address + n for n in self._starts)
        queue.clear(counts, firsts - counts)
        return _MISS_LIST.pack(counts, misses, order, keys, firsts, staging, *self._numbers)


def release(queue: Queue, scratch: Scratch) -> None:
    """Let the next gather reuse a list whose launches have all been queued."""
    if not queue.is_capturing:  # a graph can be replayed on any stream
        _reusable[_user(queue)] = scratch


def allocate_order(queue: Queue, chunks: int, nbytes: int) -> tuple[bytes, Memory]:
    """Return a MissList that has only room for an order, for gather_scan.cu, and that memory."""
    memory = queue.allocate(4 * chunks)
    return _MISS_LIST.pack(0, 0, memory.address, *[0] * 6, _bucket_shift(nbytes)), memory


def _user(queue: Queue) -> tuple[Queue, threading.Thread]:
    return queue, threading.current_thread()


def _bucket_shift(nbytes: int) -> int:
    return max((nbytes - 1).bit_length() - _BUCKET_BITS, 0)
