"""How a thread waits for kernels, which cannot wake it: it spins, then looks ever less often."""

import numpy as np

from warpstore.io import futex
from warpstore.native import intrinsics
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load32, store32

HOST_PATIENCE_SECONDS = 10.0  # for a thread that is neither at work nor answering
SPIN_NS = 2_000_000
SCANS_PER_YIELD = 64

_SHORTEST_SLEEP_NS, _LONGEST_SLEEP_NS = 50_000, 25_000_000
_SLEEP_PER_IDLE = 16  # a request is delayed by at most this part of the quiet before it
_CLOCK_MONOTONIC = 1
_clock_gettime = intrinsics.libc("clock_gettime")

# Room for a struct timespec. The caller makes it, so that the loops allocate nothing.
Timespec = np.ndarray[tuple[int], np.dtype[np.int64]]


@jit
def nanoseconds(time: Timespec) -> int:
    _clock_gettime(_CLOCK_MONOTONIC, time.ctypes.data)
    return int(time[0] * 1_000_000_000 + time[1])


@jit
def doze(alarm: int, seen: int, idle_ns: int, time: Timespec) -> int:
    """Sleep unless the alarm has rung since it was `seen`. Gives the time since it last did."""
    sleep_ns = min(max(idle_ns // _SLEEP_PER_IDLE, _SHORTEST_SLEEP_NS), _LONGEST_SLEEP_NS)
    time[0], time[1] = 0, sleep_ns
    futex.sleep(alarm, seen, time.ctypes.data)
    return idle_ns + sleep_ns if load32(alarm) == seen else 0


@jit
def ring(alarm: int) -> None:
    store32(alarm, load32(alarm) + 1)
    futex.wake(alarm)
