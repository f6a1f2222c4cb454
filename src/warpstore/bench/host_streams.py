"""The host baseline for sequential I/O, by each method that may be the fastest."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpstore.bench.gathers import PAGE_SIZE
from warpstore.bench.timing import require, seconds_of
from warpstore.io.buffers import contiguous
from warpstore.native import intrinsics
from warpstore.native.decorators import jit

_CHUNK = 4 << 20
_pwrite, _fdatasync = intrinsics.libc("pwrite"), intrinsics.libc("fdatasync")


class Stream(NamedTuple):
    """One method of sequential I/O. Each call returns the seconds that it took."""

    threads: int
    direct: bool

    def __str__(self) -> str:
        return f"{self.threads} thread{'s' * (self.threads > 1)}{', O_DIRECT' * self.direct}"

    def write(self, path: Path, nbytes: int) -> float:
        """Write and sync a new file. It is sized first, so that the writes are not serialised."""
        remove(path)
        with self._opened(path) as descriptor:
            os.ftruncate(descriptor, nbytes)
            seconds = self._transfer(descriptor, nbytes, writes=True)
            return seconds + seconds_of(lambda: os.fdatasync(descriptor))

    def read(self, path: Path) -> float:
        with self._opened(path) as descriptor:
            return self._transfer(descriptor, path.stat().st_size, writes=False)

    def sync_a_page(self, path: Path, rounds: int) -> float:
        """Return the mean time to overwrite and sync one page, which is the quickest sync."""
        page = _random_bytes(PAGE_SIZE).ctypes
        remove(path)
        with self._opened(path) as descriptor:
            _write_and_sync(descriptor, page.data, 1)
            seconds = seconds_of(lambda: _require(_write_and_sync(descriptor, page.data, rounds)))
        return seconds / rounds

    @contextlib.contextmanager
    def _opened(self, path: Path) -> Iterator[int]:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT * self.direct, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _transfer(self, descriptor: int, nbytes: int, *, writes: bool) -> float:
        """Transfer the file in chunks. Each thread reuses one buffer."""
        buffers = [_random_bytes(_CHUNK) for _ in range(self.threads)]
        call = os.pwritev if writes else os.preadv

        def share(thread: int) -> int:
            buffer = buffers[thread]
            positions = range(thread * _CHUNK, nbytes, self.threads * _CHUNK)
            return sum(call(descriptor, [buffer[: nbytes - at].data], at) for at in positions)

        with ThreadPoolExecutor(self.threads) as threads:
            return seconds_of(
                lambda: _require(sum(threads.map(share, range(self.threads))) == nbytes)
            )


STREAMS = [Stream(threads, direct) for direct in (False, True) for threads in (1, 4, 8)]


def remove(path: Path) -> None:
    """Delete a file and sync. Every trial starts so, since a disk can be slow after a deletion."""
    path.unlink(missing_ok=True)
    os.sync()


def _random_bytes(nbytes: int) -> NDArray[np.uint8]:
    buffer = contiguous(nbytes)
    buffer[:] = np.frombuffer(np.random.default_rng(0).bytes(nbytes), np.uint8)
    return buffer


def _require(complete: bool) -> None:
    require(complete, "one of the host's own calls on a file failed")


@jit
def _write_and_sync(descriptor: int, page: int, rounds: int) -> bool:
    for _ in range(rounds):
        if _pwrite(descriptor, page, PAGE_SIZE, 0) != PAGE_SIZE or _fdatasync(descriptor) & 1:
            return False
    return True
