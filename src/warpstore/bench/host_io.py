"""The host baseline for random I/O: reads and writes pages by each method that may be fastest."""

import contextlib
import functools
import itertools
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.bench.gathers import PAGE_SIZE
from warpstore.bench.timing import require
from warpstore.io import uring
from warpstore.native import intrinsics
from warpstore.native.decorators import jit

_pread, _pwrite = intrinsics.libc("pread"), intrinsics.libc("pwrite")
_sched_yield = intrinsics.libc("sched_yield")

Positions = NDArray[np.int64]


class IoMethod(NamedTuple):
    threads: int
    direct: bool = False
    depth: int = 0  # of each thread's io_uring, if it has one
    mapped: bool = False

    def __str__(self) -> str:
        how = (
            f"io_uring of {self.depth}" if self.depth else "mmap" if self.mapped else "plain calls"
        )
        return f"{self.threads} x {how}{', O_DIRECT' * self.direct}"

    def transfer(
        self, path: Path, positions: Positions, pages: NDArray[np.uint32], writes: bool
    ) -> None:
        """Read or write page k of `pages` at file offset positions[k]. Writes are synced."""
        bounds = np.linspace(0, len(positions), self.threads + 1, dtype=int)
        with contextlib.ExitStack() as stack:
            jobs = []
            for first, end in itertools.pairwise(bounds):
                # One descriptor per thread, or they would contend on its reference count.
                descriptor = os.open(path, os.O_RDWR | os.O_DIRECT * self.direct)
                stack.callback(os.close, descriptor)
                loop = self._loop(descriptor, stack)
                jobs.append(
                    functools.partial(loop, writes, positions[first:end], pages[first:].ctypes.data)
                )
            with ThreadPoolExecutor(self.threads) as threads:
                moved = sum(threads.map(lambda job: job(), jobs))
            require(moved == pages.nbytes, f"the host moved {moved} of {pages.nbytes} bytes")
            if writes:
                os.fdatasync(descriptor)

    def _loop(self, descriptor: int, stack: contextlib.ExitStack) -> Callable[..., int]:
        if self.depth:
            ring = stack.enter_context(contextlib.closing(uring.Ring(self.depth)))
            return functools.partial(_by_ring, ring.address, self.depth, descriptor)
        if self.mapped:
            mapping = mmap.mmap(descriptor, 0)
            mapping.madvise(mmap.MADV_RANDOM)
            return functools.partial(_by_copying, np.frombuffer(mapping, np.uint8))
        return functools.partial(_by_calls, descriptor)


def read_methods() -> list[IoMethod]:
    rings = [(1, 32), (1, 256), (4, 32), (4, 64), (14, 9), (14, 128)]
    return [IoMethod(n, True) for n in (16, 64)] + [IoMethod(n, True, depth) for n, depth in rings]


def write_methods() -> list[IoMethod]:
    return [IoMethod(1), IoMethod(4), IoMethod(16, mapped=True), IoMethod(4, True, 64)]


def drop_from_os_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def page_aligned(count: int) -> NDArray[np.uint32]:
    pages = np.frombuffer(mmap.mmap(-1, count * PAGE_SIZE, flags=mmap.MAP_PRIVATE), np.uint32)
    pages[:] = 0
    return pages.reshape(count, -1)


@jit
def _by_calls(descriptor: int, writes: bool, positions: Positions, memory: int) -> int:
    moved = 0
    for index, position in enumerate(positions):
        if writes:
            moved += _pwrite(descriptor, memory + index * PAGE_SIZE, PAGE_SIZE, position)
        else:
            moved += _pread(descriptor, memory + index * PAGE_SIZE, PAGE_SIZE, position)
    return moved


@jit
def _by_copying(mapping: NDArray[np.uint8], writes: bool, positions: Positions, memory: int) -> int:
    """Copy pages into a mapping. It is used only for writes."""
    for index, position in enumerate(positions):
        target = np.int64(mapping.ctypes.data) + position
        intrinsics.copy(target, memory + index * PAGE_SIZE, PAGE_SIZE)
    return len(positions) * PAGE_SIZE


@jit
def _by_ring(
    ring: int, depth: int, descriptor: int, writes: bool, positions: Positions, memory: int
) -> int:
    submitted = done = moved = 0
    while done < len(positions):
        while submitted < min(done + depth, len(positions)):
            page = memory + submitted * PAGE_SIZE
            uring.push(ring, writes, descriptor, positions[submitted], PAGE_SIZE, page, 1)
            submitted += 1
        uring.submit(ring)
        tag, nbytes = uring.pop(ring)
        if not tag:
            _sched_yield(0)
        while tag:
            done, moved = done + 1, moved + nbytes
            tag, nbytes = uring.pop(ring)
    return moved
