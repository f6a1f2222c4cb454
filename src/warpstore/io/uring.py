"""An io_uring of reads and writes, for one native thread."""

import ctypes
import mmap
import os
import struct

import numpy as np

from warpstore.io.file_table import RING_ENTER, libc, table_address
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import call, load32, load64, store32, store64

_SETUP, _ENTER = 425, 426  # on every architecture
_READ, _WRITE = 22, 23
_GETEVENTS = 1
_ENTRIES_AT = 0x10000000
_NEEDED_FEATURES = 1 | 8  # IORING_FEAT_SINGLE_MMAP, and a bit as old as READ and WRITE
_PARAMETERS = struct.Struct("=2I12xI16x" + "2I16xI12x" + "2I12xI16x")
_ENTRY_BYTES, _COMPLETION_BYTES = 64, 16

# Byte offsets of the int64 words that describe a ring.
_DESCRIPTOR, _MASK, _HEAD, _TAIL, _ENTRIES, _DONE_MASK, _DONE_HEAD, _DONE_TAIL, _DONE = range(
    0, 72, 8
)


class Ring:
    """An io_uring for at most `depth` operations in flight. Raises OSError if it is unavailable."""

    def __init__(self, depth: int) -> None:
        parameters = ctypes.create_string_buffer(_PARAMETERS.size)
        descriptor = libc.syscall(ctypes.c_long(_SETUP), ctypes.c_long(depth), parameters)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._descriptor = descriptor
        try:
            count, done_count, features, head, tail, array, *done = _PARAMETERS.unpack(parameters)
            if features & _NEEDED_FEATURES != _NEEDED_FEATURES:
                raise OSError("io_uring needs Linux 5.6")
            if libc.syscall(*map(ctypes.c_long, (_ENTER, descriptor, 0, 0, 0, 0, 0))) < 0:
                raise OSError(ctypes.get_errno(), "io_uring can be set up, but not used")
            nbytes = max(array + 4 * count, done[-1] + _COMPLETION_BYTES * done_count)
            self._rings = np.frombuffer(mmap.mmap(descriptor, nbytes), np.uint32)
            entries = mmap.mmap(descriptor, _ENTRY_BYTES * count, offset=_ENTRIES_AT)
        except BaseException:
            self.close()
            raise
        self._entries = np.frombuffer(entries, np.uint8)
        self._rings[array // 4 :][:count] = range(count)
        base = self._rings.ctypes.data
        words = descriptor, count - 1, base + head, base + tail, self._entries.ctypes.data
        self._words = np.array([*words, done_count - 1, *(base + each for each in done)], np.int64)
        self.address: int = self._words.ctypes.data

    def close(self) -> None:
        os.close(self._descriptor)


@jit
def push(
    ring: int, writes: bool, descriptor: int, position: int, nbytes: int, memory: int, tag: int
) -> None:
    """Add a read or write to the submission queue. `pop` returns its `tag`."""
    tail = load32(load64(ring + _TAIL))
    entry = load64(ring + _ENTRIES) + (tail & load64(ring + _MASK)) * _ENTRY_BYTES
    store64(entry, descriptor << 32 | (_WRITE if writes else _READ))
    store64(entry + 8, position)
    store64(entry + 16, memory)
    store64(entry + 24, nbytes)
    store64(entry + 32, tag)
    store32(load64(ring + _TAIL), tail + 1)


@inlined
def _enter(ring: int, new: int, min_complete: int) -> None:
    flags, descriptor = _GETEVENTS if min_complete else 0, load64(ring + _DESCRIPTOR)
    call(load64(table_address(RING_ENTER)), _ENTER, descriptor, new, min_complete, flags, 0, 0)


@jit
def submit(ring: int) -> None:
    count = (load32(load64(ring + _TAIL)) - load32(load64(ring + _HEAD))) & 0xFFFFFFFF
    if count:
        _enter(ring, count, 0)


@jit
def wait(ring: int) -> None:
    """Sleep until a submitted operation completes. It may wake spuriously."""
    _enter(ring, 0, 1)


@jit
def pop_unsubmitted(ring: int) -> int:
    """Remove an operation that the kernel did not accept. Return its tag, or else zero."""
    tail = load32(load64(ring + _TAIL))
    if tail == load32(load64(ring + _HEAD)):
        return 0
    store32(load64(ring + _TAIL), tail - 1)
    return load64(load64(ring + _ENTRIES) + (tail - 1 & load64(ring + _MASK)) * _ENTRY_BYTES + 32)


@jit
def pop(ring: int) -> tuple[int, int]:
    """Return the tag of a finished operation, or zero, and how many bytes it transferred."""
    head = load32(load64(ring + _DONE_HEAD))
    if head == load32(load64(ring + _DONE_TAIL)):
        return 0, 0
    completion = load64(ring + _DONE) + (head & load64(ring + _DONE_MASK)) * _COMPLETION_BYTES
    tag, result = load64(completion), load32(completion + 8)
    store32(load64(ring + _DONE_HEAD), head + 1)
    return tag, result if result < 1 << 31 else 0
