"""Setting up one thread's queue of jobs, with an io_uring or else with helper threads."""

import mmap

import numpy as np
from numpy.typing import NDArray

from warpstore.files import jobs
from warpstore.files.helpers import Helpers
from warpstore.files.ring import Ring

RING_DEPTH = 128


class Queue:
    """`words` are where the thread finds it. The thread may be running, with no job under way."""

    def __init__(self, words: NDArray[np.int64], helper_count: int) -> None:
        self._words = words
        self._engine: Ring | Helpers
        try:
            self._engine, word, depth = Ring(RING_DEPTH), jobs.RING, RING_DEPTH
        except OSError:
            self._engine = Helpers(helper_count)
            word, depth = jobs.HELPERS, self._engine.count
        if not depth:
            return
        memory = mmap.mmap(-1, depth * jobs.BOUNCE_BYTES, flags=mmap.MAP_PRIVATE)
        self._bounces = np.frombuffer(memory, np.uint8)
        self._jobs = np.zeros((depth, jobs.JOB_BYTES // 8), np.int64)
        first, numbers = self._jobs.ctypes.data, np.arange(depth)
        self._jobs[:-1, jobs.NEXT // 8] = first + numbers[1:] * jobs.JOB_BYTES
        self._jobs[:, jobs.BOUNCE // 8] = self._bounces.ctypes.data + numbers * jobs.BOUNCE_BYTES
        words[jobs.FREE // 8] = first
        words[word // 8] = self._engine.address

    def abandon(self) -> None:
        """For a forked child, where the ring is still the parent's and the helpers are gone."""
        self._words[[jobs.RING // 8, jobs.HELPERS // 8]] = 0

    def close(self) -> None:
        self.abandon()
        self._engine.close()
