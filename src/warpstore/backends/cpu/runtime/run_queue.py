"""The seeded random numbers and the run queue.

The scheduler runs one warp for one quantum. The lanes in `machine.scheduled_lanes` switch directly
to each other, in a seeded order, and the last one switches back to the scheduler.
"""

from warpstore.backends.cpu.runtime.primitives import lowest_bit, resume_fiber
from warpstore.backends.cpu.runtime.state import WARP_SIZE, Machine, Thread, Warp, WorkList

# Knuth's MMIX generator. Only its high bits are used.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407


def random_word(machine: Machine) -> int:
    """Return 32 random bits."""
    machine.random = machine.random * _MULTIPLIER + _INCREMENT
    return machine.random >> 32


def random_below(machine: Machine, bound: int) -> int:
    return random_word(machine) * bound >> 32


def one_in(machine: Machine, odds: int) -> bool:
    return random_below(machine, odds) == 0


def put(work_list: WorkList, item: int) -> None:
    work_list.items[work_list.count] = item
    work_list.count += 1


def take_last(work_list: WorkList) -> int:
    work_list.count -= 1
    return work_list.items[work_list.count]


def take_any(machine: Machine, work_list: WorkList) -> int:
    chosen = random_below(machine, work_list.count)
    item = work_list.items[chosen]
    work_list.items[chosen] = take_last(work_list)
    return item


def wake(machine: Machine, warp: Warp, lanes: int) -> None:
    """Make lanes runnable.

    A warp is in `machine.ready` exactly when it has runnable lanes and is not the current warp.
    """
    if not warp.ready | warp.converging and warp is not machine.warp:
        put(machine.ready, warp.index)
    warp.ready |= lanes


def next_scheduled(machine: Machine, warp: Warp) -> Thread:
    """Remove a random lane from this quantum and return its thread, or the host if none is left."""
    lanes = machine.scheduled_lanes
    if not lanes:
        return machine.host
    skipped = random_below(machine, WARP_SIZE)
    lane = (lowest_bit((lanes | lanes << WARP_SIZE) >> skipped) + skipped) % WARP_SIZE
    machine.scheduled_lanes = lanes ^ 1 << lane
    warp.ready ^= 1 << lane
    return warp.threads[lane]


def stop(thread: Thread, site: int, status: int, detail: int) -> None:
    """Return to Python, which resumes the thread only after a host call."""
    machine = thread.machine
    thread.site = site
    machine.status = status
    machine.detail = detail
    machine.stopped_thread = thread
    resume_fiber(thread, machine.host)
