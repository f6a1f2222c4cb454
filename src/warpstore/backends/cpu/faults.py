"""Turns the state of a stopped launch into a message that says what went wrong, and where."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from warpstore.backends.cpu.grid import RECURSION_BYTES, Grid
from warpstore.backends.cpu.memory import Region
from warpstore.backends.cpu.program import Site
from warpstore.backends.cpu.runtime.primitives import bits
from warpstore.backends.cpu.runtime.state import BARRIERS, WINDOW_SHIFT, Space, Status, Thread
from warpstore.errors import KernelError

_NEARBY_BYTES = 1 << 20
_MAX_PLACES = 6
_WINDOWS = {space.value: space for space in (Space.SHARED, Space.LOCAL, Space.CONST)}
_DEADLOCKS = {
    Status.ALL_WAITING: "every thread waits for others that will never arrive",
    Status.ALL_SPINNING: "threads spin, and nothing can change what they read",
}


def explain(grid: Grid, status: Status) -> KernelError:
    """Return the error for a launch that stopped with `status`."""
    if status in _DEADLOCKS:
        return _grid_error(grid, f"deadlock: {_DEADLOCKS[status]}", "spinning")
    thread = grid.machine.stopped_thread
    assert thread
    return thread_error(grid, _CAUSES[status](grid, thread, grid.program.sites[thread.site]))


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


def _target(grid: Grid, site: Site) -> tuple[Space, int, str]:
    """Return the state space, the address and a description of the access that failed."""
    space, address = Space(site.space), grid.machine.detail % 2**64
    if space == Space.GENERIC:
        space, address = split_generic(address)
    size = f"{site.size} byte{'s' * (site.size > 1)}"
    return space, address, f"{space.name.lower()} {site.note} of {size} at {address:#x}"


def _misaligned(grid: Grid, thread: Thread, site: Site) -> str:
    return f"misaligned {_target(grid, site)[2]}"


def _bad_address(grid: Grid, thread: Thread, site: Site) -> str:
    space, address, access = _target(grid, site)
    if space == Space.LOCAL:
        return f"out-of-bounds {access}; the thread has {thread.local_bytes} bytes"
    if space == Space.SHARED and address >> 31 == 1:
        address -= 1 << 32

    def distance(region: Region) -> int:
        return max(region.address - address, address + site.size - region.address - region.nbytes)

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
    Status.STOPPED: lambda grid, thread, site: site.note,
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
