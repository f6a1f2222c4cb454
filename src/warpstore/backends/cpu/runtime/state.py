"""The state of a launch, and the constants that Python, the runtime and kernels agree on.

A `site` is an index into the kernel's table of instructions that can wait or fail. A set of lanes,
or of a block's warps, is a bit mask.
"""

from __future__ import annotations

from enum import IntEnum

from warpstore.backends.cpu.runtime.records import Array, Record

WARP_SIZE = 32
ALL_LANES = (1 << WARP_SIZE) - 1
BARRIERS = 16

# A generic address is a host address, or an offset into the window `space << WINDOW_SHIFT`.
WINDOW_SHIFT = 56


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    CONST = 3
    CODE = 4
    GENERIC = 5


class Status(IntEnum):
    RUNNING = 0
    FINISHED = 1
    HOST_CALL = 2
    ALL_WAITING = 3
    ALL_SPINNING = 4
    BAD_ADDRESS = 5
    MISALIGNED = 6
    STACK_OVERFLOW = 7
    NOT_IN_MASK = 8
    BAD_BARRIER = 9
    # The site's own text says what is wrong.
    STOPPED = 10


class Collective(IntEnum):
    SHUFFLE = 0
    MATCH = 1
    # These three all take the union of the lanes' values.
    SYNC = 2
    VOTE = 3
    OR = 4
    AND = 5
    XOR = 6
    ADD = 7
    MIN = 8
    MAX = 9
    # One of each for every barrier, so that lanes at different barriers never meet.
    BARRIER_WAIT = BARRIERS
    BARRIER_ARRIVE = 2 * BARRIERS


class Range(Record):
    start: int
    end: int


class Ranges(Record):
    """Sorted and disjoint."""

    items: Array[Range]
    count: int


class Hint(Record):
    """Where one load or store last found valid memory: `count` aligned elements from `start`."""

    start: int
    count: int


class Thread(Record):
    # First, for the context switch.
    stack_pointer: int
    # Frames grow down from here, and local memory grows up. Zero until the thread first runs.
    stack: int
    local_bytes: int
    machine: Machine
    block: Block
    warp: Warp
    lane: int
    x: int
    y: int
    z: int
    # Backward branches and calls left before the thread must give way.
    fuel: int
    # Whether it has changed memory or read a clock since it last gave way.
    progressed: int
    site: int
    # The call in the kernel's own body that it is inside, if any.
    call_site: int
    last_address: int
    # Its part in a collective. The result replaces `value`.
    collective: int
    mask: int
    value: int
    operand: int
    trail: Trail


class Trail(Record):
    """What `spins` knows of a thread, valid for one epoch."""

    epoch: int
    samples: int
    fingerprint: int
    repeats: int


class Warp(Record):
    """A live lane is running, or is in exactly one of the four sets, or waits at a barrier."""

    threads: Array[Thread]
    block: Block
    index: int
    rank: int
    live: int
    ready: int
    asleep: int
    due: int  # when the first of the sleepers wants to wake, in `Machine.sleep_time`
    # In `activemask`, and in any other collective.
    gathering: int
    waiting: int
    barrier_result: int


class Barrier(Record):
    # Counts of warps. Expecting none means all that have not exited.
    arrivals: int
    expected: int
    # Sets of warps.
    arrived: int
    waiting: int
    # True predicates in the low half, and threads in the high half.
    tally: int


class Block(Record):
    warps: Array[Warp]
    barriers: Array[Barrier]
    index: int
    shared: int
    live: int
    x: int
    y: int
    z: int


class WorkList(Record):
    """Indices in no order."""

    items: Array[int]
    count: int


class Poller(Record):
    step: int
    context: int


class Machine(Record):
    # The launch.
    entry: int
    grid_x: int
    grid_y: int
    grid_z: int
    block_x: int
    block_y: int
    block_z: int
    block_threads: int
    block_warps: int
    dynamic_shared_bytes: int
    shared_bytes: int
    grid_workspace: int
    pollers: Array[Poller]
    poller_count: int
    # Memory.
    constants: int
    variables: int
    readable: Ranges
    writable: Ranges
    host_visible: Ranges
    shared_ranges: Ranges
    constant_ranges: Ranges
    # Room for the resident blocks. Each is set up when it is first needed.
    block_capacity: int
    blocks: Array[Block]
    warps: Array[Warp]
    threads: Array[Thread]
    trails: Array[Trail]
    barriers: Array[Barrier]
    shared_memory: int
    shared_stride: int
    blocks_set_up: int
    free_blocks: WorkList
    next_stack: int
    stack_stride: int
    free_stacks: WorkList
    frame_limit: int
    local_limit: int
    # Scheduling. `host` stands for the thread that called `run`.
    random: int
    blocks_started: int
    resident: int
    ready: WorkList
    sleeping: WorkList
    warp: Warp | None
    turn: int
    host: Thread
    clock: int
    sleep_time: int
    poll_soon: int
    # An epoch ends whenever a thread makes progress.
    epoch: int
    quiet_since: int
    # Why `run` returned.
    status: int
    culprit: Thread | None
    detail: int
