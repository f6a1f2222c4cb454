"""The runtime functions that a translated kernel calls to sleep, yield or synchronise."""

from warpstore.backends.cpu.runtime.addressing import find
from warpstore.backends.cpu.runtime.clusters import release_if_complete
from warpstore.backends.cpu.runtime.collectives import try_complete
from warpstore.backends.cpu.runtime.fibers import FUEL, suspend
from warpstore.backends.cpu.runtime.livelock import in_cycle, sample
from warpstore.backends.cpu.runtime.primitives import bits, nanoseconds
from warpstore.backends.cpu.runtime.run_queue import one_in, put, stop, wake
from warpstore.backends.cpu.runtime.state import (
    ALL_LANES,
    BARRIERS,
    WARP_SIZE,
    Misuse,
    Status,
    Thread,
)

_CYCLES_PER_CLOCK_READ = 64
_RETRY_NS = 1000


def preemption_point(thread: Thread, site: int, address: int) -> None:
    """Yield at random. Called before every fence and every access that synchronises threads."""
    machine = thread.machine
    retrying = site == thread.site and address == thread.last_address
    thread.site = site
    thread.last_address = address
    if retrying:
        _back_off(thread, _RETRY_NS)
    elif one_in(machine, 2):
        thread.warp.ready |= 1 << thread.lane
        suspend(thread)
    if in_cycle(thread) and find(machine.host_visible, address):
        # A host thread can still end this spin, so it is not a livelock.
        thread.progressed = 1


def sleep(thread: Thread, site: int, duration: int) -> None:
    thread.site = site
    thread.machine.clock += duration // WARP_SIZE
    _back_off(thread, max(duration, 1))


def refuel(thread: Thread, site: int, stack_pointer: int) -> None:
    """Preempt a thread that has used up its fuel, and sample it for the livelock detector."""
    machine = thread.machine
    thread.site = site
    thread.fuel = FUEL
    if not thread.progressed and not machine.poller_count:
        sample(thread, stack_pointer)
    _back_off(thread, _RETRY_NS)


def _back_off(thread: Thread, duration: int) -> None:
    """Yield, and run at a low priority for as long as other threads have work."""
    warp = thread.warp
    wake_time = thread.machine.sleep_time + duration
    if warp.asleep:
        warp.wake_time = min(warp.wake_time, wake_time)
    else:
        put(thread.machine.sleeping, warp.index)
        warp.wake_time = wake_time
    warp.asleep |= 1 << thread.lane
    thread.machine.poll_soon = 1
    suspend(thread)


def join_collective(
    thread: Thread, site: int, kind: int, mask: int, value: int, operand: int
) -> int:
    """Block until the lanes in `mask` have joined a collective, and return its result.

    The low half of the return value is the result. Except for a shuffle, the high half is the mask
    of the lanes that took part.
    """
    if not mask >> thread.lane & 1:
        stop(thread, site, Status.NOT_IN_MASK, mask)
    thread.site = site
    thread.collective = kind
    thread.mask = mask
    thread.value = value
    thread.operand = operand
    thread.warp.waiting |= 1 << thread.lane
    try_complete(thread)
    suspend(thread)
    return thread.value


def barrier(thread: Thread, site: int, kind: int, number: int, threads: int, vote: int) -> int:
    """Arrive at a block barrier and return its tally. `threads` is zero for the whole block."""
    if number >= BARRIERS or threads % WARP_SIZE:
        stop(thread, site, Status.BAD_BARRIER, number | threads << 32)
    warps = threads // WARP_SIZE
    expected = 0 if warps == thread.machine.block_warps else warps
    join_collective(thread, site, kind + number, ALL_LANES, vote, expected)
    return thread.warp.barrier_result


def arrive_at_cluster(thread: Thread, site: int) -> None:
    cluster = thread.block.cluster
    if thread.cluster_phase > cluster.phase:
        stop(thread, site, Status.MISUSE, Misuse.ARRIVED_TWICE)
    thread.progressed = 1
    thread.cluster_phase = cluster.phase + 1
    cluster.arrivals += 1
    release_if_complete(thread.machine, cluster)


def wait_for_cluster(thread: Thread, site: int) -> None:
    if not thread.cluster_phase:
        stop(thread, site, Status.MISUSE, Misuse.WAIT_WITHOUT_ARRIVAL)
    thread.site = site
    if thread.cluster_phase > thread.block.cluster.phase:
        thread.warp.at_cluster_barrier |= 1 << thread.lane
        suspend(thread)
    thread.cluster_phase = 0


def gather_warp(thread: Thread, site: int, value: int, uniform: int) -> bool:
    """Block until the whole warp is at this instruction, with the same `uniform` in every lane.

    It returns True only in the last lane. That one does the warp's work, with each lane's `value`,
    before the others run again.
    """
    if not hold_warp(thread, site, value, uniform):
        return False
    wake(thread.machine, thread.warp, ALL_LANES ^ 1 << thread.lane)
    return True


def hold_warp(thread: Thread, site: int, value: int, uniform: int) -> bool:
    """Gather the warp as `gather_warp` does, and leave it to the last lane to wake the others."""
    warp = thread.warp
    if warp.live != ALL_LANES:
        stop(thread, site, Status.MISUSE, Misuse.PARTIAL_WARP)
    thread.site = site
    thread.value = value
    thread.operand = uniform
    others = warp.gathering
    if others | 1 << thread.lane != ALL_LANES:
        warp.gathering |= 1 << thread.lane
        suspend(thread)
        return False
    for lane in bits(others):
        if warp.threads[lane].site != site:
            stop(thread, site, Status.MISUSE, Misuse.DIVERGENT_WARP)
        if warp.threads[lane].operand != uniform:
            stop(thread, site, Status.MISUSE, Misuse.DIVERGENT_OPERAND)
    warp.gathering = 0
    return True


def active_mask(thread: Thread, site: int) -> int:
    thread.site = site
    thread.warp.converging |= 1 << thread.lane
    suspend(thread)
    return thread.value


def call_host(thread: Thread, site: int, arguments: int) -> int:
    """Return to Python to call the function that the site names, with the words at `arguments`."""
    thread.progressed = 1
    stop(thread, site, Status.HOST_CALL, arguments)
    return thread.value


def read_clock(thread: Thread) -> int:
    thread.progressed = 1
    thread.machine.clock += _CYCLES_PER_CLOCK_READ
    return thread.machine.clock


def read_timer(thread: Thread) -> int:
    thread.progressed = 1
    return nanoseconds()
