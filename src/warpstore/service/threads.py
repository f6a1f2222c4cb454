"""The loops of the service threads.

A kernel cannot wake a thread, so someone has to poll. Workers do while they have work, and then
park. One sentinel watches the parked workers' doorbells, less often the longer nothing happens.
A worker that parks just as its doorbell rings is woken by the sentinel's next look.
"""

import numpy as np

from warpstore import intrinsics
from warpstore.files import futex
from warpstore.intrinsics import load32, load64, store32
from warpstore.native import jit
from warpstore.service.layout import (
    CHANNELS,
    CHANNELS_PER_THREAD,
    LAUNCHES,
    PARKED,
    STOPPING,
    THREAD_BYTES,
    THREADS,
)
from warpstore.service.serving import is_waiting, next_request, step

_SPIN_NS = 2_000_000
_SCANS_PER_YIELD = 64
_SLOW_DISK_NAP_MICROSECONDS = 100
_SHORTEST_SLEEP_NS, _LONGEST_SLEEP_NS = 50_000, 25_000_000
_SLEEP_PER_IDLE = 16  # the sentinel delays a request by at most this part of the quiet before it

_CLOCK_MONOTONIC = 1
_usleep = intrinsics.libc("usleep")
_clock_gettime = intrinsics.libc("clock_gettime")
_sched_yield = intrinsics.libc("sched_yield")

# Room for a struct timespec. The caller makes it, so that the loops allocate nothing.
Timespec = np.ndarray[tuple[int], np.dtype[np.int64]]


@jit
def work(service: int, thread: int, time: Timespec) -> None:
    parked = load64(service + THREADS) + thread * THREAD_BYTES + PARKED
    empty_scans = quiet_since = 0
    while not load64(service + STOPPING) or is_waiting(service, thread):
        empty_scans = 0 if step(service, thread) else empty_scans + 1
        if empty_scans and empty_scans % _SCANS_PER_YIELD == 0:
            _clock_gettime(_CLOCK_MONOTONIC, time.ctypes.data)
            now = time[0] * 1_000_000_000 + time[1]
            if empty_scans == _SCANS_PER_YIELD:
                quiet_since = now
            if now - quiet_since < _SPIN_NS:
                _sched_yield(0)
            elif is_waiting(service, thread):
                _usleep(_SLOW_DISK_NAP_MICROSECONDS)
            else:
                store32(parked, 1)
                futex.sleep(parked, 1, 0)
                store32(parked, 0)
                empty_scans = 0


@jit
def watch(service: int, time: Timespec) -> None:
    share = load64(service + CHANNELS_PER_THREAD)
    idle_ns = 0
    while not load64(service + STOPPING):
        launches = load32(service + LAUNCHES)
        for thread in range(load64(service + CHANNELS) // share):
            parked = load64(service + THREADS) + thread * THREAD_BYTES + PARKED
            end = (thread + 1) * share
            if not load32(parked):
                idle_ns = 0
            elif next_request(service, thread * share, end) < end:
                store32(parked, 0)
                futex.wake(parked)
                idle_ns = 0
        sleep_ns = min(max(idle_ns // _SLEEP_PER_IDLE, _SHORTEST_SLEEP_NS), _LONGEST_SLEEP_NS)
        time[0], time[1] = 0, sleep_ns
        futex.sleep(service + LAUNCHES, launches, time.ctypes.data)
        idle_ns = idle_ns + sleep_ns if load32(service + LAUNCHES) == launches else 0
