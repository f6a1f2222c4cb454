"""Setting up one thread's queue of jobs, with an io_uring or else with helper threads."""

import contextlib
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from warpstore.io import jobs
from warpstore.io.buffers import page_aligned
from warpstore.io.thread_pool import Helpers
from warpstore.io.uring import Ring

RING_DEPTH = 128

_FEWEST_JOBS = 8
_UNLIMITED = 1 << 20  # for a drive that does not tell, such as a RAID or one on a network
_DRIVES = Path("/sys/dev/block")


class JobQueue:
    """`words` are where the thread finds it. The thread may be running, with no job under way."""

    def __init__(self, words: NDArray[np.int64], helper_count: int) -> None:
        self._words = words
        self._engine: Ring | Helpers
        try:
            self._engine, word, depth = Ring(RING_DEPTH), jobs.RING, RING_DEPTH
        except OSError:
            self._engine = Helpers(helper_count)
            word, depth = jobs.HELPERS, self._engine.count
        self._depth = depth
        if not depth:
            return
        self._bounces = page_aligned(depth * jobs.BOUNCE_BYTES)
        self._jobs = np.zeros((depth, jobs.JOB_BYTES // 8), np.int64)
        first, numbers = self._jobs.ctypes.data, np.arange(depth)
        self._jobs[:-1, jobs.NEXT // 8] = first + numbers[1:] * jobs.JOB_BYTES
        self._jobs[:, jobs.BOUNCE // 8] = self._bounces.ctypes.data + numbers * jobs.BOUNCE_BYTES
        words[jobs.FREE // 8] = first
        words[jobs.LIMIT // 8] = depth
        words[word // 8] = self._engine.address

    def limit(self, most_jobs: int) -> None:
        self._words[jobs.LIMIT // 8] = min(max(most_jobs, _FEWEST_JOBS), self._depth)

    def abandon(self) -> None:
        """For a forked child, where the ring is still the parent's and the helpers are gone."""
        self._words[[jobs.RING // 8, jobs.HELPERS // 8]] = 0

    def close(self) -> None:
        self.abandon()
        self._engine.close()


def jobs_for(drive: int) -> int:
    """How many to keep under way on the drive with this `st_dev`: half of what its queues hold.

    With more, threads wait in the system for room, and the drive delivers a tenth less.
    """
    own = _DRIVES / f"{os.major(drive)}:{os.minor(drive)}"
    for whole in (own, own / ".."):  # it may be a partition
        with contextlib.suppress(OSError, ValueError):
            length = int((whole / "queue/nr_requests").read_text())
            return length * len(list((whole / "mq").iterdir())) // 2
    return _UNLIMITED
