"""What a translated kernel calls to wait, to give way, or to meet other threads."""

from warpstore.backends.cpu.runtime.addressing import find
from warpstore.backends.cpu.runtime.collectives import try_complete
from warpstore.backends.cpu.runtime.fibers import FUEL, suspend
from warpstore.backends.cpu.runtime.livelock import in_cycle, sample
from warpstore.backends.cpu.runtime.primitives import nanoseconds
from warpstore.backends.cpu.runtime.run_queue import one_in, put, stop
from warpstore.backends.cpu.runtime.state import ALL_LANES, BARRIERS, WARP_SIZE, Status, Thread

_CYCLES_PER_CLOCK_READ = 64
_RETRY_NS = 1000


def interleave(thread: Thread, site: int, address: int) -> None:
    """Comes before every access that other threads may be watching, and before every fence."""
    machine = thread.machine
    retrying = site == thread.site and address == thread.last_address
    thread.site = site
    thread.last_address = address
    if retrying:
        _doze(thread, _RETRY_NS)
    elif one_in(machine, 2):
        thread.warp.ready |= 1 << thread.lane
        suspend(thread)
    if in_cycle(thread) and find(machine.host_visible, address):
        # A host thread may yet end this spin.
        thread.progressed = 1


def sleep(thread: Thread, site: int, duration: int) -> None:
    thread.site = site
    thread.machine.clock += duration // WARP_SIZE
    _doze(thread, max(duration, 1))


def refuel(thread: Thread, site: int, stack_pointer: int) -> None:
    machine = thread.machine
    thread.site = site
    thread.fuel = FUEL
    if not thread.progressed and not machine.poller_count:
        sample(thread, stack_pointer)
    _doze(thread, _RETRY_NS)


def _doze(thread: Thread, duration: int) -> None:
    """Give way, and run again only now and then while other threads have work."""
    warp = thread.warp
    due = thread.machine.sleep_time + duration
    if warp.asleep:
        warp.due = min(warp.due, due)
    else:
        put(thread.machine.sleeping, warp.index)
        warp.due = due
    warp.asleep |= 1 << thread.lane
    thread.machine.poll_soon = 1
    suspend(thread)


def meet(thread: Thread, site: int, kind: int, mask: int, value: int, operand: int) -> int:
    """A collective of the lanes in `mask`.

    The low half of the result is the answer. Except for a shuffle, the high half is the lanes
    that took part.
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
    """`threads` is zero for the whole block. Gives the barrier's tally."""
    if number >= BARRIERS or threads % WARP_SIZE:
        stop(thread, site, Status.BAD_BARRIER, number | threads << 32)
    warps = threads // WARP_SIZE
    expected = 0 if warps == thread.machine.block_warps else warps
    meet(thread, site, kind + number, ALL_LANES, vote, expected)
    return thread.warp.barrier_result


def active_mask(thread: Thread, site: int) -> int:
    thread.site = site
    thread.warp.gathering |= 1 << thread.lane
    suspend(thread)
    return thread.value


def call_host(thread: Thread, site: int, arguments: int) -> int:
    """Python reads the words at `arguments`, and the site tells it what to do with them."""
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
