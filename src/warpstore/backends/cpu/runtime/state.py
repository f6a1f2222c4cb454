"""The state of a launch, and the constants that Python, the runtime and kernels agree on.

A `site` is an index into the kernel's table of instructions that can block or fault. A set of
lanes, or of a block's warps, is a bit mask.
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
    # The site's `note` is the error message.
    STOPPED = 10


class Collective(IntEnum):
    SHUFFLE = 0
    MATCH = 1
    # These three all compute the bitwise OR of the lanes' values.
    SYNC = 2
    VOTE = 3
    OR = 4
    AND = 5
    XOR = 6
    ADD = 7
    MIN = 8
    MAX = 9
    # The barrier's number is added to these, so that lanes at different barriers never match.
    BARRIER_WAIT = BARRIERS
    BARRIER_ARRIVE = 2 * BARRIERS


class Range(Record):
    start: int
    end: int


class Ranges(Record):
    """Address ranges, sorted and disjoint."""

    items: Array[Range]
    count: int


class Hint(Record):
    """An inline cache of the range an access last hit: `count` aligned elements at `start`."""

    start: int
    count: int


class Thread(Record):
    # The context switch requires this to be the first field.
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
    # Backward branches and calls left before the thread must yield.
    fuel: int
    # Whether it has changed memory or read a clock since it last yielded.
    progressed: int
    site: int
    # The site of the outermost call that the thread is in, or zero.
    call_site: int
    last_address: int
    # Its arguments to the collective that it is in. The result replaces `value`.
    collective: int
    mask: int
    value: int
    operand: int
    history: SpinHistory


class SpinHistory(Record):
    """The livelock detector's record of a thread, valid for one epoch."""

    epoch: int
    samples: int
    fingerprint: int
    repeats: int


class Warp(Record):
    """A live lane is running, is in exactly one of the four sets, or is blocked at a barrier."""

    threads: Array[Thread]
    block: Block
    index: int
    rank: int
    live: int
    ready: int
    asleep: int
    wake_time: int  # the earliest among the sleeping lanes, in `Machine.sleep_time`
    # The lanes that are blocked in `activemask`, and those blocked in any other collective.
    converging: int
    waiting: int
    barrier_result: int


class Barrier(Record):
    # Counts of warps. If `expected` is zero, the barrier waits for all warps that have not exited.
    arrivals: int
    expected: int
    # Sets of warps.
    arrived: int
    waiting: int
    # The count of true predicates in the low half, and the count of threads in the high half.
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
    """An unordered list of indices."""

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
    # Storage for the resident blocks. Each is initialised on first use.
    block_capacity: int
    blocks: Array[Block]
    warps: Array[Warp]
    threads: Array[Thread]
    histories: Array[SpinHistory]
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
    # Scheduling. `host` is the context of the host thread that called `run`.
    random: int
    blocks_started: int
    resident: int
    ready: WorkList
    sleeping: WorkList
    warp: Warp | None
    scheduled_lanes: int
    host: Thread
    clock: int
    sleep_time: int
    poll_soon: int
    # An epoch ends whenever a thread makes progress.
    epoch: int
    spinning_since: int
    # Why `run` returned.
    status: int
    stopped_thread: Thread | None
    detail: int
