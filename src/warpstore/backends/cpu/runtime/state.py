"""The state of a launch, and the constants that Python, the runtime and kernels agree on.

A `site` is an index into the kernel's table of instructions that can block or fault. A set of
lanes, or of a block's warps, is a bit mask.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Any

from warpstore.backends.cpu.runtime.records import Array, Record

WARP_SIZE = 32
ALL_LANES = (1 << WARP_SIZE) - 1
BARRIERS = 16

# A generic address is a host address, or an offset into the window `space << WINDOW_SHIFT`.
WINDOW_SHIFT = 56
# As on a GPU, a shared address has its block's rank in the cluster from this bit up.
RANK_SHIFT = 24
SHARED_OFFSET_MASK = (1 << RANK_SHIFT) - 1


class Space(IntEnum):
    GLOBAL = 0
    SHARED = 1
    LOCAL = 2
    CONST = 3
    CODE = 4
    GENERIC = 5
    # The shared memory of any block of the cluster. Its generic addresses are in SHARED's window.
    CLUSTER = 6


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
    UNSUPPORTED = 11
    # The detail is a `Misuse`.
    MISUSE = 12
    BLOCK_EXITED = 13


class Misuse(IntEnum):
    PARTIAL_WARP = auto()
    DIVERGENT_WARP = auto()
    DIVERGENT_OPERAND = auto()
    ARRIVED_TWICE = auto()
    WAIT_WITHOUT_ARRIVAL = auto()
    COPY_SIZE = auto()
    BARRIER_ELSEWHERE = auto()
    MAP_KIND = auto()
    MAP_COORDINATE = auto()
    NEGATIVE_COORDINATE = auto()
    OUTSIDE_BOUNDING_BOX = auto()
    PADDED_STORE = auto()
    REDUCTION_TYPE = auto()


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
    # The phase of the cluster's barrier that it has arrived for and not yet waited for, or zero.
    cluster_phase: int


class SpinHistory(Record):
    """The livelock detector's record of a thread, valid for one epoch."""

    epoch: int
    samples: int
    fingerprint: int
    repeats: int


class Warp(Record):
    """A live lane is running, is in exactly one of the six sets, or is blocked at a barrier."""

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
    # The lanes that are blocked in a matrix instruction, and those at the cluster's barrier.
    gathering: int
    at_cluster_barrier: int
    # Its part of a `wgmma`, while its lanes are blocked until the rest of the warpgroup arrives.
    product: Operation | None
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
    cluster: Cluster
    # Its place in the cluster. `window` is the shared address at which its shared memory starts.
    rank: int
    window: int
    rank_x: int
    rank_y: int
    rank_z: int


class Cluster(Record):
    """Blocks that are resident together. A launch with no clusters has one for each block."""

    blocks: Array[Block]
    index: int
    # Its live blocks and unfinished operations. Its shared memory is reused once there are none.
    users: int
    x: int
    y: int
    z: int
    # The barrier counts threads.
    live_threads: int
    arrivals: int
    phase: int


class Operation(Record):
    """An asynchronous copy or `wgmma`, from its issue until its queue drops it."""

    # The function that does the work. It takes the operation, and cannot fail.
    perform: Any
    thread: Thread
    index: int
    # Its place in `Machine.pending`, or -1 once it is complete.
    slot: int
    queue: Queue | None
    next: Operation | None
    group: int
    # Whether it completes only after all that are ahead of it in its queue.
    in_order: int
    # The address of PAYLOAD_BYTES that are its own.
    payload: int
    # A copy's host addresses, and the mbarrier that it signals.
    target: int
    source: int
    target_bytes: int
    source_bytes: int
    barrier: int
    reduction: Reduction | None
    # The buffer that holds its source, once a wait has made it read that.
    staging: int


class Reduction(Record):
    """`function(old, operand, 0)` returns the new value of an element."""

    function: int
    element_bytes: int


class Queue(Record):
    """The operations that one wait instruction covers, oldest first."""

    head: Operation | None
    tail: Operation
    committed_groups: int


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
    cluster_x: int
    cluster_y: int
    cluster_z: int
    cluster_blocks: int
    is_explicit_cluster: int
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
    clusters: Array[Cluster]
    blocks: Array[Block]
    warps: Array[Warp]
    threads: Array[Thread]
    histories: Array[SpinHistory]
    barriers: Array[Barrier]
    shared_memory: int
    shared_stride: int
    blocks_set_up: int
    free_clusters: WorkList
    next_stack: int
    stack_stride: int
    free_stacks: WorkList
    frame_limit: int
    local_limit: int
    # Only a kernel that calls more of the runtime than its core has these.
    is_extended: int
    operations: Array[Operation]
    operations_set_up: int
    free_operations: WorkList
    payloads: int
    queues: Array[Queue]
    staging: int
    busy_staging: int
    scratch: int
    # Scheduling. `host` is the context of the host thread that called `run`.
    random: int
    blocks_started: int
    resident: int
    ready: WorkList
    sleeping: WorkList
    pending: WorkList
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
    # For a bad address: the description of the access, and its length.
    bad_access: int
    bad_bytes: int
