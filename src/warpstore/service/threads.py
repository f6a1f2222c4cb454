"""The loops of the service's thread pool.

A kernel cannot wake a host thread, so some thread must poll. Workers poll while they have work, and
then park. One monitor thread polls the parked workers' doorbells, with a backoff while idle. A
worker that parks just as its doorbell rings is woken by the monitor's next scan.
"""

from warpstore.io import futex
from warpstore.native import intrinsics
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load32, load64, store32, store64
from warpstore.service.backoff import (
    SCANS_PER_YIELD,
    SPIN_NS,
    Timespec,
    nanoseconds,
    sleep_with_backoff,
)
from warpstore.service.dispatch import is_waiting, next_request, step
from warpstore.service.layout import (
    CHANNELS,
    CHANNELS_PER_THREAD,
    LAST_ZERO_COPY,
    LAUNCHES,
    PARKED,
    STOPPING,
    THREAD_BYTES,
    THREADS,
    ZERO_COPY_READ,
)

_SLOW_DISK_SLEEP_MICROSECONDS = 100
_IDLE_SPIN_NS = 300_000  # a few times what it takes to be woken
_usleep = intrinsics.libc("usleep")
_sched_yield = intrinsics.libc("sched_yield")


@jit
def work(service: int, thread: int, time: Timespec) -> None:
    """Serve one thread's channels until the service stops and its jobs are done."""
    parked = load64(service + THREADS) + thread * THREAD_BYTES + PARKED
    empty_scans = quiet_since = 0
    while not load64(service + STOPPING) or is_waiting(service, thread):
        empty_scans = 0 if step(service, thread) else empty_scans + 1
        if empty_scans and empty_scans % SCANS_PER_YIELD == 0:
            now = nanoseconds(time)
            if empty_scans == SCANS_PER_YIELD:
                quiet_since = now
            if now - quiet_since < (SPIN_NS if is_waiting(service, thread) else _IDLE_SPIN_NS):
                _sched_yield(0)
            elif is_waiting(service, thread):
                _usleep(_SLOW_DISK_SLEEP_MICROSECONDS)
            else:
                store32(parked, 1)
                futex.sleep(parked, 1, 0)
                store32(parked, 0)
                empty_scans = 0


@jit
def monitor(service: int, time: Timespec) -> None:
    """Wake parked workers that have requests, until the service stops."""
    share = load64(service + CHANNELS_PER_THREAD)
    idle_ns = 0
    while not load64(service + STOPPING):
        launches = load32(service + LAUNCHES)
        if load32(service + ZERO_COPY_READ):
            store32(service + ZERO_COPY_READ, 0)
            store64(service + LAST_ZERO_COPY, nanoseconds(time))
        for thread in range(load64(service + CHANNELS) // share):
            parked = load64(service + THREADS) + thread * THREAD_BYTES + PARKED
            end = (thread + 1) * share
            if not load32(parked):
                idle_ns = 0
            elif next_request(service, thread * share, end) < end:
                store32(parked, 0)
                futex.wake(parked)
                idle_ns = 0
        idle_ns = sleep_with_backoff(service + LAUNCHES, launches, idle_ns, time)
