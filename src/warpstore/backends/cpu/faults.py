"""Turns the state of a stopped launch into a message that says what went wrong, and where."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from warpstore.backends.cpu.grid import RECURSION_BYTES, Grid
from warpstore.backends.cpu.memory import Region
from warpstore.backends.cpu.program import Site
from warpstore.backends.cpu.runtime import addressing
from warpstore.backends.cpu.runtime.primitives import bits
from warpstore.backends.cpu.runtime.state import (
    BARRIERS,
    RANK_SHIFT,
    WINDOW_SHIFT,
    Misuse,
    Space,
    Status,
    Thread,
)
from warpstore.errors import KernelError, UnsupportedInstructionError

_NEARBY_BYTES = 1 << 20
_MAX_PLACES = 6
_WINDOWS = {space.value: space for space in (Space.SHARED, Space.LOCAL, Space.CONST)}
_DEADLOCKS = {
    Status.ALL_WAITING: "every thread waits for others that will never arrive",
    Status.ALL_SPINNING: "threads spin, and nothing can change what they read",
}
_MISUSES = {
    Misuse.PARTIAL_WARP: "the instruction needs all 32 lanes, and this warp has fewer",
    Misuse.DIVERGENT_WARP: "the lanes of a warp are at different matrix instructions",
    Misuse.DIVERGENT_OPERAND: "the lanes of a warp differ in an address, stride or descriptor",
    Misuse.ARRIVED_TWICE: "the thread arrives twice in one phase of the cluster's barrier",
    Misuse.WAIT_WITHOUT_ARRIVAL: "the thread waits at the cluster's barrier, and has not arrived",
    Misuse.COPY_SIZE: "the size of a bulk copy must be a multiple of 16 bytes",
    Misuse.BARRIER_ELSEWHERE: "a copy's mbarrier must be in the same block as its destination",
    Misuse.MAP_KIND: "the tensor map is invalid, or has another rank or mode than the instruction",
    Misuse.MAP_COORDINATE: "a box's rows must start and end at multiples of 16 bytes",
    Misuse.NEGATIVE_COORDINATE: "a copy to a tensor cannot have negative coordinates",
    Misuse.OUTSIDE_BOUNDING_BOX: "an im2col copy starts outside its bounding box",
    Misuse.PADDED_STORE: "the bounding box of an im2col store must lie within its tensor",
    Misuse.REDUCTION_TYPE: "the tensor's element type does not have this reduction",
}


def explain(grid: Grid, status: Status) -> KernelError:
    """Return the error for a launch that stopped with `status`."""
    if status in _DEADLOCKS:
        return _grid_error(grid, f"deadlock: {_DEADLOCKS[status]}", "spinning")
    thread = grid.machine.stopped_thread
    assert thread
    error = thread_error(grid, _CAUSES[status](grid, thread, grid.program.sites[thread.site]))
    return UnsupportedInstructionError(*error.args) if status == Status.UNSUPPORTED else error


def timed_out(grid: Grid) -> KernelError:
    return _grid_error(grid, "timed out", "running")


def thread_error(grid: Grid, cause: str) -> KernelError:
    """Return an error that names the thread that stopped the launch."""
    thread = grid.machine.stopped_thread
    assert thread
    return KernelError(f"kernel {grid.program.name}: {cause}\n  {_describe_thread(grid, thread)}")


def split_generic(address: int) -> tuple[Space, int]:
    """Return the state space of a generic address, and the offset in that space."""
    space = _WINDOWS.get(address >> WINDOW_SHIFT, Space.GLOBAL)
    return space, address - (space << WINDOW_SHIFT)


def _describe_thread(grid: Grid, thread: Thread) -> str:
    block, sites = thread.block, grid.program.sites
    site = sites[thread.site]
    outermost_first = [*site.source, *sites[thread.call_site].source][::-1]
    source = f" at {', in '.join(outermost_first)}" if outermost_first else ""
    who = f"block ({block.x}, {block.y}, {block.z}), thread ({thread.x}, {thread.y}, {thread.z})"
    return f"{who}{source}\n    PTX line {site.ptx_line}: {site.instruction}"


def _target(grid: Grid) -> tuple[Space, int, str]:
    """Return the state space, the address and a description of the access that failed."""
    machine = grid.machine
    access, address = machine.bad_access, machine.detail % 2**64
    space = Space(access >> addressing.SPACE_SHIFT & 0xFF)
    if space == Space.GENERIC:
        space, address = split_generic(address)
    elif space == Space.CLUSTER:
        space = Space.SHARED
    kind = "store" if access & addressing.WRITES else "load"
    kind = "atomic" if access & addressing.ATOMIC else kind
    size = f"{machine.bad_bytes} byte{'s' * (machine.bad_bytes > 1)}"
    return space, address, f"{space.name.lower()} {kind} of {size} at {address:#x}"


def _misaligned(grid: Grid, thread: Thread, site: Site) -> str:
    alignment = grid.machine.bad_access & addressing.SIZE_MASK
    needs = f", which must be a multiple of {alignment}" * (alignment != grid.machine.bad_bytes)
    return f"misaligned {_target(grid)[2]}{needs}"


def _block_exited(grid: Grid, thread: Thread, site: Site) -> str:
    _, address, access = _target(grid)
    return f"{access}, in block {address >> RANK_SHIFT} of the cluster, which has exited"


def _bad_address(grid: Grid, thread: Thread, site: Site) -> str:
    machine = grid.machine
    space, address, access = _target(grid)
    if space == Space.LOCAL:
        return f"out-of-bounds {access}; the thread has {thread.local_bytes} bytes"
    if space == Space.SHARED:
        # An offset may have gone below zero, and borrowed from the rank.
        rank = (address + (1 << RANK_SHIFT - 1)) % 2**32 >> RANK_SHIFT
        address = (address - (rank << RANK_SHIFT) + 2**31) % 2**32 - 2**31
        if rank >= machine.cluster_blocks:
            return f"out-of-bounds {access}, which is in no block of the cluster"
        is_own = machine.bad_access >> addressing.SPACE_SHIFT & 0xFF == Space.SHARED
        if is_own and rank not in (0, thread.block.rank):
            return f"out-of-bounds {access}, in block {rank}, which needs .shared::cluster"

    def distance(region: Region) -> int:
        return max(region.address - address, address + machine.bad_bytes - region.span[1])

    allocated = grid.space.regions() if space == Space.GLOBAL else []
    nearest = min([*allocated, *grid.own_regions.get(space, [])], key=distance, default=None)
    if nearest is None or distance(nearest) > _NEARBY_BYTES:
        return f"out-of-bounds {access}, which is near no allocation"
    if distance(nearest) <= 0:
        return f"{access}, which is read-only"
    what = nearest.name or "an allocation"
    return (
        f"out-of-bounds {access}: offset {address - nearest.address} "
        f"in {what}, which has {nearest.nbytes} bytes"
    )


_CAUSES: dict[Status, Callable[[Grid, Thread, Site], str]] = {
    Status.BAD_ADDRESS: _bad_address,
    Status.MISALIGNED: _misaligned,
    Status.BLOCK_EXITED: _block_exited,
    Status.STOPPED: lambda grid, thread, site: site.note,
    Status.UNSUPPORTED: lambda grid, thread, site: site.note,
    Status.MISUSE: lambda grid, thread, site: _MISUSES[Misuse(grid.machine.detail)],
    Status.STACK_OVERFLOW: lambda grid, thread, site: (
        f"stack overflow: recursion may take {RECURSION_BYTES >> 10} KiB a thread"
    ),
    Status.NOT_IN_MASK: lambda grid, thread, site: (
        f"lane {thread.lane} is not in its own mask {grid.machine.detail:#010x}"
    ),
    Status.BAD_BARRIER: lambda grid, thread, site: (
        f"barrier {grid.machine.detail % 2**32} for {(grid.machine.detail >> 32) % 2**32} threads: "
        f"there are {BARRIERS} barriers, and each counts whole warps"
    ),
}


def _grid_error(grid: Grid, cause: str, activity: str) -> KernelError:
    """Return an error that lists where the threads are. `activity` labels the runnable ones."""
    machine = grid.machine
    places: dict[tuple[bool, int], list[Thread]] = defaultdict(list)
    for thread, waits in _live_threads(grid):
        places[waits, thread.site].append(thread)
    lines = [f"kernel {grid.program.name}: {cause}"]
    for waits, site in sorted(places)[:_MAX_PLACES]:
        threads = places[waits, site]
        state = "waiting" if waits else activity
        lines.append(f"  {len(threads)} {state}, such as {_describe_thread(grid, threads[0])}")
    if len(places) > _MAX_PLACES:
        lines.append(f"  and others at {len(places) - _MAX_PLACES} more places")
    if pending := machine.grid_x * machine.grid_y * machine.grid_z - machine.blocks_started:
        lines.append(f"  {pending} blocks cannot start, since {machine.resident} are resident")
    return KernelError("\n".join(lines))


def _live_threads(grid: Grid) -> Iterator[tuple[Thread, bool]]:
    """Yield each live thread, and whether it is blocked waiting for other threads."""
    machine = grid.machine
    for index in range(machine.blocks_set_up * machine.block_warps):
        warp = machine.warps[index]
        can_run = warp.ready | warp.asleep | warp.converging
        for lane in bits(warp.live):
            yield warp.threads[lane], not can_run >> lane & 1
