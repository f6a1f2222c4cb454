"""Chooses which blocks are resident and which warp runs next.

Every choice comes from the seed. Real time decides only when to return to Python.
"""

from warpstore.backends.cpu.runtime.collectives import group_lanes
from warpstore.backends.cpu.runtime.fibers import switch
from warpstore.backends.cpu.runtime.livelock import all_spinning
from warpstore.backends.cpu.runtime.primitives import bits, call, fill, nanoseconds, prefetch
from warpstore.backends.cpu.runtime.run_queue import (
    next_in_turn,
    one_in,
    put,
    random_word,
    take_any,
    take_last,
    wake,
)
from warpstore.backends.cpu.runtime.state import BARRIERS, WARP_SIZE, Block, Machine, Status, Warp

# How long `run` keeps Python waiting, and so how long Ctrl-C takes.
_SLICE_NS = 20_000_000
_TURNS_PER_TIME_CHECK = 64
_CYCLES_PER_TURN = 32
_CACHE_LINE = 64

# Each of these happens once in so many turns, besides when nothing else can.
_CHANGE_WARP = 4
_WAKE_SLEEPERS = 8
_WAKE_OUT_OF_TURN = 8
_RUN_SOME_LANES = 8
_GROUP_EARLY = 8
_POLL = 16

# Shared memory starts out as garbage, but as the same garbage in every run.
_UNINITIALIZED = 0xCD


def run(machine: Machine) -> int:
    """Run the launch for a while. Gives a `Status`."""
    caller = machine.culprit
    machine.status = Status.RUNNING
    machine.culprit = None
    if caller:
        switch(machine.host, caller)
    deadline = nanoseconds() + _SLICE_NS
    while machine.status == Status.RUNNING:
        for _ in range(_TURNS_PER_TIME_CHECK):
            if machine.status == Status.RUNNING:
                _take_turn(machine)
        if machine.status == Status.RUNNING and nanoseconds() > deadline:
            stuck = not _can_admit(machine) and machine.resident and all_spinning(machine)
            return Status.ALL_SPINNING if stuck else Status.RUNNING
    return machine.status


def _take_turn(machine: Machine) -> None:
    machine.clock += _CYCLES_PER_TURN
    if machine.poller_count and (machine.poll_soon or one_in(machine, _POLL)):
        machine.poll_soon = 0
        for index in range(machine.poller_count):
            call(machine.pollers[index].step, machine.pollers[index].context)
    warp = _choose_warp(machine)
    if not warp:
        machine.status = Status.ALL_WAITING if machine.resident else Status.FINISHED
        return
    if warp.gathering and (not warp.ready or one_in(machine, _GROUP_EARLY)):
        group_lanes(machine, warp)
    machine.turn = warp.ready
    if one_in(machine, _RUN_SOME_LANES):
        machine.turn &= random_word(machine)
    if not machine.turn:
        return
    first = next_in_turn(machine, warp)
    if first.stack:
        # Every stack is on a page of its own, so it pays to take the misses all at once.
        for lane in bits(machine.turn):
            prefetch(warp.threads[lane].stack_pointer)
            prefetch(warp.threads[lane].stack_pointer + _CACHE_LINE)
            prefetch(warp.threads[lane].stack_pointer + 2 * _CACHE_LINE)
    switch(machine.host, first)


def _choose_warp(machine: Machine) -> Warp | None:
    last = machine.warp
    if last and last.ready | last.gathering:
        if not one_in(machine, _CHANGE_WARP):
            return last
        put(machine.ready, last.index)
    machine.warp = None
    # Few resident blocks run fastest, so each one makes the next less likely while there is work.
    if _can_admit(machine) and (
        not machine.ready.count or one_in(machine, 1 << min(3 * machine.resident - 2, 12))
    ):
        _admit_block(machine)
    if machine.sleeping.count and (not machine.ready.count or one_in(machine, _WAKE_SLEEPERS)):
        sleeper = _take_sleeper(machine)
        wake(machine, sleeper, sleeper.asleep)
        sleeper.asleep = 0
    if machine.ready.count:
        machine.warp = machine.warps[take_any(machine, machine.ready)]
    return machine.warp


def _take_sleeper(machine: Machine) -> Warp:
    """Mostly the one that is due first, so that backing off lets others get on, as on a GPU."""
    pool = machine.sleeping
    if one_in(machine, _WAKE_OUT_OF_TURN):
        return machine.warps[take_any(machine, pool)]
    first = 0
    for index in range(pool.count):
        if machine.warps[pool.items[index]].due < machine.warps[pool.items[first]].due:
            first = index
    sleeper = machine.warps[pool.items[first]]
    pool.items[first] = take_last(pool)
    machine.sleep_time = max(machine.sleep_time, sleeper.due)
    return sleeper


def _can_admit(machine: Machine) -> bool:
    more = machine.blocks_started < machine.grid_x * machine.grid_y * machine.grid_z
    return more and machine.resident < machine.block_capacity


def _admit_block(machine: Machine) -> None:
    if not machine.free_blocks.count:
        _set_up_block(machine)
    block = machine.blocks[take_last(machine.free_blocks)]
    number = machine.blocks_started
    machine.blocks_started += 1
    machine.resident += 1
    block.x = number % machine.grid_x
    block.y = number // machine.grid_x % machine.grid_y
    block.z = number // machine.grid_x // machine.grid_y
    block.live = (1 << machine.block_warps) - 1
    fill(block.shared, _UNINITIALIZED, machine.shared_bytes)
    for rank in range(machine.block_warps):
        warp = block.warps[rank]
        warp.live = (1 << min(machine.block_threads - rank * WARP_SIZE, WARP_SIZE)) - 1
        wake(machine, warp, warp.live)


def _set_up_block(machine: Machine) -> None:
    index = machine.blocks_set_up
    machine.blocks_set_up += 1
    block = machine.blocks[index]
    block.index = index
    block.warps = machine.warps[index * machine.block_warps :]
    block.barriers = machine.barriers[index * BARRIERS :]
    block.shared = machine.shared_memory + index * machine.shared_stride
    for rank in range(machine.block_warps):
        _set_up_warp(machine, block, rank)
    put(machine.free_blocks, index)


def _set_up_warp(machine: Machine, block: Block, rank: int) -> None:
    warp = block.warps[rank]
    warp.block = block
    warp.rank = rank
    warp.index = block.index * machine.block_warps + rank
    warp.threads = machine.threads[warp.index * WARP_SIZE :]
    for lane in range(WARP_SIZE):
        thread = warp.threads[lane]
        thread.machine = machine
        thread.block = block
        thread.warp = warp
        thread.lane = lane
        thread.trail = machine.trails[warp.index * WARP_SIZE + lane]
        number = rank * WARP_SIZE + lane
        thread.x = number % machine.block_x
        thread.y = number // machine.block_x % machine.block_y
        thread.z = number // machine.block_x // machine.block_y
