"""Setup of one thread's I/O job queue, backed by an io_uring or else by a thread pool."""

import contextlib
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warpstore.io import jobs
from warpstore.io.buffers import page_aligned
from warpstore.io.thread_pool import WorkerPool
from warpstore.io.uring import Ring

RING_DEPTH = 128

_MIN_JOBS = 8
_UNLIMITED = 1 << 20  # for a drive with no known queue depth, such as a RAID or a network drive
_DRIVES = Path("/sys/dev/block")


class JobQueue:
    """The owner of a queue's backend and buffers. `words` is the native state (see jobs.py).

    The queue's thread may already be running, provided that it has no job in flight.
    """

    def __init__(self, words: NDArray[np.int64], worker_count: int) -> None:
        self._words = words
        self._backend: Ring | WorkerPool
        try:
            self._backend, word, depth = Ring(RING_DEPTH), jobs.RING, RING_DEPTH
        except OSError:
            self._backend = WorkerPool(worker_count)
            word, depth = jobs.POOL, self._backend.count
        self._depth = depth
        if not depth:
            return
        self._bounce_buffers = page_aligned(depth * jobs.BOUNCE_BYTES)
        self._jobs = np.zeros((depth, jobs.JOB_BYTES // 8), np.int64)
        first, numbers = self._jobs.ctypes.data, np.arange(depth)
        self._jobs[:-1, jobs.NEXT // 8] = first + numbers[1:] * jobs.JOB_BYTES
        self._jobs[:, jobs.BOUNCE // 8] = (
            self._bounce_buffers.ctypes.data + numbers * jobs.BOUNCE_BYTES
        )
        words[jobs.FREE // 8] = first
        words[jobs.LIMIT // 8] = depth
        words[word // 8] = self._backend.address

    def limit(self, max_jobs: int) -> None:
        """Limit the number of jobs in flight."""
        self._words[jobs.LIMIT // 8] = min(max(max_jobs, _MIN_JOBS), self._depth)

    def abandon(self) -> None:
        """Detach the backend, as after a fork: the ring is the parent's, and the pool is gone."""
        self._words[[jobs.RING // 8, jobs.POOL // 8]] = 0

    def close(self) -> None:
        self.abandon()
        self._backend.close()


def queue_depth_for(drive: int) -> int:
    """Return how many jobs to keep in flight on the drive with this `st_dev`.

    That is half the depth of its queues. With more, threads block in the kernel waiting for a slot,
    and throughput falls by a tenth.
    """
    own = _DRIVES / f"{os.major(drive)}:{os.minor(drive)}"
    for whole in (own, own / ".."):  # it may be a partition
        with contextlib.suppress(OSError, ValueError):
            length = int((whole / "queue/nr_requests").read_text())
            return length * len(list((whole / "mq").iterdir())) // 2
    return _UNLIMITED
