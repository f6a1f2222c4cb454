"""Managed and pinned memory, which has the same address in the program, here, and in kernels."""

import ctypes
import mmap
import os
import secrets
import weakref
from collections import defaultdict

from warpstore.backends.protocol import Memory
from warpstore.checker.programs.channel import Channel
from warpstore.errors import CapacityError, DeviceError
from warpstore.io import memfd
from warpstore.runtime.queue import Queue
from warpstore.sizes import host_memory_bytes

# The file is sparse, so only pages that are touched take memory.
_ARENA_BYTES = 1 << 38
# Far from where Linux puts heaps, libraries and stacks.
_LOWEST_ADDRESS, _CANDIDATES = 0x2000_0000_0000, 64
_ATTEMPTS = 8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = [*[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_size_t] * 2
_libc.madvise.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_size_t(-1).value


class Arena:
    """One sparse file that both processes map. It stays mapped until no kernel can use it."""

    def __init__(self, channel: Channel, queue: Queue) -> None:
        self._queue = queue
        self._next = _map_in_both(channel)
        self._end = self._next + _ARENA_BYTES
        self._freed: dict[int, list[int]] = defaultdict(list)
        weakref.finalize(self, _libc.munmap, self._next, _ARENA_BYTES).atexit = False

    def allocate(self, nbytes: int) -> Memory:
        """Allocate zeroed memory, followed by a page that belongs to no allocation."""
        extent = 1 << (nbytes + 2 * mmap.PAGESIZE - 1).bit_length()
        if nbytes > host_memory_bytes():
            raise CapacityError(f"the host has no room for {nbytes} bytes")
        if self._freed[extent]:
            address = self._freed[extent].pop()
        elif self._next + extent <= self._end:
            address, self._next = self._next, self._next + extent
        else:
            raise CapacityError("the program has used up its managed and pinned memory")
        return self._queue.pin(address, nbytes, _Extent(self, address, extent))

    def release(self, address: int, extent: int) -> None:
        if _libc.madvise(address, extent, mmap.MADV_REMOVE):
            ctypes.memset(address, 0, extent)
        self._freed[extent].append(address)


class _Extent:
    """A range of the arena, which is released when the device drops its last reference."""

    def __init__(self, arena: Arena, address: int, nbytes: int) -> None:
        weakref.finalize(self, arena.release, address, nbytes).atexit = False


def _map_in_both(channel: Channel) -> int:
    descriptor = memfd.create("warpstore-program")
    try:
        os.ftruncate(descriptor, _ARENA_BYTES)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        for _ in range(_ATTEMPTS):
            wanted = _LOWEST_ADDRESS + secrets.randbelow(_CANDIDATES) * _ARENA_BYTES
            address: int = _libc.mmap(wanted, _ARENA_BYTES, access, mmap.MAP_SHARED, descriptor, 0)
            if address == _MAP_FAILED:
                continue
            shared = False
            try:
                if shared := channel.map(address, _ARENA_BYTES, descriptor):
                    return address
            finally:
                if not shared:
                    _libc.munmap(address, _ARENA_BYTES)
    finally:
        os.close(descriptor)
    raise DeviceError("found no addresses for managed and pinned memory; is `ulimit -v` set?")
