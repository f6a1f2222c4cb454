"""Seeded choices, and the bookkeeping of whose turn it is.

The scheduler gives one warp a turn. The lanes in `machine.turn` then pass the processor straight
to each other, in a seeded order, and the last hands it back.
"""

from warpstore.backends.cpu.runtime.primitives import lowest_bit, resume_fiber
from warpstore.backends.cpu.runtime.state import WARP_SIZE, Machine, Thread, Warp, WorkList

# Knuth's MMIX generator. Only its high bits are used.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407


def random_word(machine: Machine) -> int:
    """32 random bits."""
    machine.random = machine.random * _MULTIPLIER + _INCREMENT
    return machine.random >> 32


def random_below(machine: Machine, bound: int) -> int:
    return random_word(machine) * bound >> 32


def one_in(machine: Machine, odds: int) -> bool:
    return random_below(machine, odds) == 0


def put(pool: WorkList, item: int) -> None:
    pool.items[pool.count] = item
    pool.count += 1


def take_last(pool: WorkList) -> int:
    pool.count -= 1
    return pool.items[pool.count]


def take_any(machine: Machine, pool: WorkList) -> int:
    chosen = random_below(machine, pool.count)
    item = pool.items[chosen]
    pool.items[chosen] = take_last(pool)
    return item


def wake(machine: Machine, warp: Warp, lanes: int) -> None:
    """A warp is in the ready pool exactly when it has lanes to run and it is not its turn."""
    if not warp.ready | warp.gathering and warp is not machine.warp:
        put(machine.ready, warp.index)
    warp.ready |= lanes


def next_in_turn(machine: Machine, warp: Warp) -> Thread:
    turn = machine.turn
    if not turn:
        return machine.host
    skipped = random_below(machine, WARP_SIZE)
    lane = (lowest_bit((turn | turn << WARP_SIZE) >> skipped) + skipped) % WARP_SIZE
    machine.turn = turn ^ 1 << lane
    warp.ready ^= 1 << lane
    return warp.threads[lane]


def stop(thread: Thread, site: int, status: int, detail: int) -> None:
    """Return to Python, which resumes the thread only after a host call."""
    machine = thread.machine
    thread.site = site
    machine.status = status
    machine.detail = detail
    machine.culprit = thread
    resume_fiber(thread, machine.host)
