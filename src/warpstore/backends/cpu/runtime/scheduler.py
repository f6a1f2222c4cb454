"""Chooses which blocks are resident and which warp runs next.

Every choice comes from the seed. Real time decides only when to return to Python.
"""

from warpstore.backends.cpu.runtime.async_queue import complete_any
from warpstore.backends.cpu.runtime.collectives import resolve_active_masks
from warpstore.backends.cpu.runtime.fibers import switch
from warpstore.backends.cpu.runtime.livelock import all_spinning
from warpstore.backends.cpu.runtime.primitives import bits, call, fill, nanoseconds, prefetch
from warpstore.backends.cpu.runtime.run_queue import (
    next_scheduled,
    one_in,
    put,
    random_word,
    take_any,
    take_last,
    wake,
)
from warpstore.backends.cpu.runtime.state import (
    BARRIERS,
    RANK_SHIFT,
    WARP_SIZE,
    Block,
    Machine,
    Status,
    Warp,
)

# How long `run` goes before it returns to Python, which bounds the latency of Ctrl-C.
_SLICE_NS = 20_000_000
_QUANTA_PER_TIME_CHECK = 64
_CYCLES_PER_QUANTUM = 32
_CACHE_LINE = 64

# Each of these happens once in this many quanta on average, and whenever nothing else can run.
_CHANGE_WARP = 4
_WAKE_SLEEPERS = 8
_WAKE_OUT_OF_ORDER = 8
_RUN_SOME_LANES = 8
_CONVERGE_EARLY = 8
_POLL = 16
_COMPLETE_OPERATION = 16

# Shared memory starts out as garbage, but as the same garbage in every run.
_UNINITIALIZED = 0xCD


def run(machine: Machine) -> int:
    """Run the launch for one time slice, or until it stops, and return a `Status`."""
    caller = machine.stopped_thread
    machine.status = Status.RUNNING
    machine.stopped_thread = None
    if caller:
        switch(machine.host, caller)
    deadline = nanoseconds() + _SLICE_NS
    while machine.status == Status.RUNNING:
        for _ in range(_QUANTA_PER_TIME_CHECK):
            if machine.status == Status.RUNNING:
                _run_quantum(machine)
        if machine.status == Status.RUNNING and nanoseconds() > deadline:
            stuck = not _can_admit(machine) and machine.resident and all_spinning(machine)
            return Status.ALL_SPINNING if stuck else Status.RUNNING
    return machine.status


def _run_quantum(machine: Machine) -> None:
    machine.clock += _CYCLES_PER_QUANTUM
    if machine.poller_count and (machine.poll_soon or one_in(machine, _POLL)):
        machine.poll_soon = 0
        for index in range(machine.poller_count):
            call(machine.pollers[index].step, machine.pollers[index].context)
    warp = _choose_warp(machine)
    if not warp:
        # The operation that just completed may have made room for another cluster.
        if not machine.pending.count and not _can_admit(machine):
            machine.status = Status.ALL_WAITING if machine.resident else Status.FINISHED
        return
    if warp.converging and (not warp.ready or one_in(machine, _CONVERGE_EARLY)):
        resolve_active_masks(machine, warp)
    machine.scheduled_lanes = warp.ready
    if one_in(machine, _RUN_SOME_LANES):
        machine.scheduled_lanes &= random_word(machine)
    if not machine.scheduled_lanes:
        return
    first = next_scheduled(machine, warp)
    if first.stack:
        # Each stack is on its own page, so prefetch them all to overlap the cache misses.
        for lane in bits(machine.scheduled_lanes):
            prefetch(warp.threads[lane].stack_pointer)
            prefetch(warp.threads[lane].stack_pointer + _CACHE_LINE)
            prefetch(warp.threads[lane].stack_pointer + 2 * _CACHE_LINE)
    switch(machine.host, first)


def _choose_warp(machine: Machine) -> Warp | None:
    last = machine.warp
    if last and last.ready | last.converging:
        if not one_in(machine, _CHANGE_WARP):
            return last
        put(machine.ready, last.index)
    machine.warp = None
    if _can_admit(machine) and (
        not (machine.ready.count or machine.pending.count) or one_in(machine, _admission(machine))
    ):
        _admit_cluster(machine)
    if machine.pending.count and (not machine.ready.count or one_in(machine, _COMPLETE_OPERATION)):
        complete_any(machine)
    if machine.sleeping.count and (not machine.ready.count or one_in(machine, _WAKE_SLEEPERS)):
        sleeper = _take_sleeper(machine)
        wake(machine, sleeper, sleeper.asleep)
        sleeper.asleep = 0
    if machine.ready.count:
        machine.warp = machine.warps[take_any(machine, machine.ready)]
    return machine.warp


def _take_sleeper(machine: Machine) -> Warp:
    """Remove a sleeping warp: usually the earliest to wake, so that backoff works as on a GPU."""
    sleepers = machine.sleeping
    if one_in(machine, _WAKE_OUT_OF_ORDER):
        return machine.warps[take_any(machine, sleepers)]
    first = 0
    for index in range(sleepers.count):
        candidate = machine.warps[sleepers.items[index]]
        if candidate.wake_time < machine.warps[sleepers.items[first]].wake_time:
            first = index
    sleeper = machine.warps[sleepers.items[first]]
    sleepers.items[first] = take_last(sleepers)
    machine.sleep_time = max(machine.sleep_time, sleeper.wake_time)
    return sleeper


def _admission(machine: Machine) -> int:
    """Return the odds against another cluster while there is work, since fewer run faster."""
    return 1 << min(3 * (machine.resident // machine.cluster_blocks) - 2, 12)


def _can_admit(machine: Machine) -> bool:
    more = machine.blocks_started < machine.grid_x * machine.grid_y * machine.grid_z
    return more and machine.resident < machine.block_capacity


def _admit_cluster(machine: Machine) -> None:
    if not machine.free_clusters.count:
        _set_up_cluster(machine)
    cluster = machine.clusters[take_last(machine.free_clusters)]
    number = machine.blocks_started // machine.cluster_blocks
    machine.blocks_started += machine.cluster_blocks
    machine.resident += machine.cluster_blocks
    columns = machine.grid_x // machine.cluster_x
    rows = machine.grid_y // machine.cluster_y
    cluster.x = number % columns
    cluster.y = number // columns % rows
    cluster.z = number // columns // rows
    cluster.users = machine.cluster_blocks
    cluster.live_threads = machine.cluster_blocks * machine.block_threads
    for rank in range(machine.cluster_blocks):
        _admit_block(machine, cluster.blocks[rank])


def _admit_block(machine: Machine, block: Block) -> None:
    block.x = block.cluster.x * machine.cluster_x + block.rank_x
    block.y = block.cluster.y * machine.cluster_y + block.rank_y
    block.z = block.cluster.z * machine.cluster_z + block.rank_z
    block.live = (1 << machine.block_warps) - 1
    fill(block.shared, _UNINITIALIZED, machine.shared_bytes)
    for rank in range(machine.block_warps):
        warp = block.warps[rank]
        warp.live = (1 << min(machine.block_threads - rank * WARP_SIZE, WARP_SIZE)) - 1
        wake(machine, warp, warp.live)


def _set_up_cluster(machine: Machine) -> None:
    index = machine.blocks_set_up // machine.cluster_blocks
    cluster = machine.clusters[index]
    cluster.index = index
    cluster.blocks = machine.blocks[machine.blocks_set_up :]
    for rank in range(machine.cluster_blocks):
        block = cluster.blocks[rank]
        block.cluster = cluster
        block.rank = rank
        block.window = rank << RANK_SHIFT
        block.rank_x = rank % machine.cluster_x
        block.rank_y = rank // machine.cluster_x % machine.cluster_y
        block.rank_z = rank // machine.cluster_x // machine.cluster_y
        _set_up_block(machine, block)
    put(machine.free_clusters, index)


def _set_up_block(machine: Machine, block: Block) -> None:
    index = block.index = machine.blocks_set_up
    machine.blocks_set_up += 1
    block.warps = machine.warps[index * machine.block_warps :]
    block.barriers = machine.barriers[index * BARRIERS :]
    block.shared = machine.shared_memory + index * machine.shared_stride
    for rank in range(machine.block_warps):
        _set_up_warp(machine, block, rank)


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
        thread.history = machine.histories[warp.index * WARP_SIZE + lane]
        number = rank * WARP_SIZE + lane
        thread.x = number % machine.block_x
        thread.y = number // machine.block_x % machine.block_y
        thread.z = number // machine.block_x // machine.block_y
