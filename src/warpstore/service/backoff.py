"""Backoff for host threads that poll for kernels' requests, since no kernel can wake them."""

import numpy as np

from warpstore.io import futex
from warpstore.native import intrinsics
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load32, store32

HOST_TIMEOUT_SECONDS = 10.0  # until a kernel gives up on a thread that is idle and silent
SPIN_NS = 2_000_000
SCANS_PER_YIELD = 64

_SHORTEST_SLEEP_NS, _LONGEST_SLEEP_NS = 50_000, 25_000_000
_SLEEP_PER_IDLE = 16  # a request is delayed by at most 1/16 of the idle time before it
_CLOCK_MONOTONIC = 1
_clock_gettime = intrinsics.libc("clock_gettime")

# Room for a struct timespec. The caller makes it, so that the loops allocate nothing.
Timespec = np.ndarray[tuple[int], np.dtype[np.int64]]


@jit
def nanoseconds(time: Timespec) -> int:
    _clock_gettime(_CLOCK_MONOTONIC, time.ctypes.data)
    return int(time[0] * 1_000_000_000 + time[1])


@jit
def sleep_with_backoff(wake_word: int, seen: int, idle_ns: int, time: Timespec) -> int:
    """Sleep unless the word has changed from `seen`. Return the idle time since the last wake."""
    sleep_ns = min(max(idle_ns // _SLEEP_PER_IDLE, _SHORTEST_SLEEP_NS), _LONGEST_SLEEP_NS)
    time[0], time[1] = 0, sleep_ns
    futex.sleep(wake_word, seen, time.ctypes.data)
    return idle_ns + sleep_ns if load32(wake_word) == seen else 0


@jit
def wake(wake_word: int) -> None:
    """End the sleep and reset the backoff. Racing callers may add 1 in all, which is enough."""
    store32(wake_word, load32(wake_word) + 1)
    futex.wake(wake_word)
