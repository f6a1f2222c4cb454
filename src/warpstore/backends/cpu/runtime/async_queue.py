"""Asynchronous operations, which complete at seeded points between their issue and their wait.

An operation is checked when it is issued, and reads and writes memory only when it completes. It
is pending until then. One that a wait instruction covers is also in a queue, which frees it once
it and all before it are complete. A pending operation keeps its cluster's shared memory alive.
"""

from warpstore.backends.cpu.runtime.clusters import release
from warpstore.backends.cpu.runtime.primitives import call, copy, lowest_bit, outlined
from warpstore.backends.cpu.runtime.run_queue import one_in, put, random_below, take_last
from warpstore.backends.cpu.runtime.state import WARP_SIZE, Machine, Operation, Queue, Thread

# With this many in flight, issuing another completes one early.
MAX_OPERATIONS = 8192
PAYLOAD_BYTES = 2560
STAGING_BUFFERS, STAGING_BYTES = 8, 256 << 10

# A thread's queues. A warp's products are in its first lane's.
COPIES, BULK_COPIES, PRODUCTS, QUEUES = range(4)

# Some complete at once, so that a buffer that is refilled too early shows as well.
_AT_ONCE = 4


def queue_of(thread: Thread, kind: int) -> Queue:
    lane = 0 if kind == PRODUCTS else thread.lane
    return thread.machine.queues[(thread.warp.index * WARP_SIZE + lane) * QUEUES + kind]


@outlined
def new_operation(thread: Thread) -> Operation:
    """Return a blank operation, for the caller to fill in and pass to `issue`."""
    machine = thread.machine
    if not machine.free_operations.count and machine.operations_set_up < MAX_OPERATIONS:
        put(machine.free_operations, machine.operations_set_up)
        machine.operations_set_up += 1
    while not machine.free_operations.count:
        complete_any(machine)
    index = take_last(machine.free_operations)
    operation = machine.operations[index]
    operation.index = index
    operation.payload = machine.payloads + index * PAYLOAD_BYTES
    operation.thread = thread
    operation.next = operation.reduction = None
    operation.in_order = operation.barrier = operation.staging = 0
    return operation


@outlined
def issue(operation: Operation, queue: Queue | None) -> None:
    thread = operation.thread
    machine = thread.machine
    thread.progressed = 1
    thread.block.cluster.users += 1
    operation.slot = machine.pending.count
    put(machine.pending, operation.index)
    operation.queue = queue
    if queue:
        operation.group = queue.committed_groups
        if queue.head:
            queue.tail.next = operation
        else:
            queue.head = operation
        queue.tail = operation
    if one_in(machine, _AT_ONCE):
        _complete(machine, operation)


def commit_group(thread: Thread, kind: int) -> None:
    queue_of(thread, kind).committed_groups += 1


def wait_group(thread: Thread, kind: int, allowed: int) -> None:
    """Complete all but the newest `allowed` groups. With -1, uncommitted operations too."""
    queue = queue_of(thread, kind)
    complete_groups(thread.machine, queue, queue.committed_groups - allowed)


def complete_groups(machine: Machine, queue: Queue, count: int) -> None:
    """Complete the first `count` groups that the queue has had."""
    while queue.head and queue.head.group < count:
        _complete(machine, queue.head)


def wait_for_reads(thread: Thread, allowed: int) -> None:
    """Make bulk groups read their sources, as `wait_group.read` does. They write later."""
    machine = thread.machine
    queue = queue_of(thread, BULK_COPIES)
    operation = queue.head
    while operation and operation.group < queue.committed_groups - allowed:
        if operation.slot >= 0 and not operation.staging:
            buffer = lowest_bit(~machine.busy_staging)
            if buffer < STAGING_BUFFERS:
                machine.busy_staging |= 1 << buffer
                operation.staging = machine.staging + buffer * STAGING_BYTES
                copy(operation.staging, operation.source, operation.source_bytes)
                operation.source = operation.staging
            else:
                _complete(machine, operation)
        # If it was just freed, its link is still intact.
        operation = operation.next


def complete_all(thread: Thread) -> None:
    while thread.machine.pending.count:
        complete_any(thread.machine)


def complete_any(machine: Machine) -> None:
    chosen = machine.pending.items[random_below(machine, machine.pending.count)]
    _complete(machine, machine.operations[chosen])


@outlined
def _complete(machine: Machine, operation: Operation) -> None:
    queue = operation.queue
    if not queue:
        _perform(machine, operation)
        put(machine.free_operations, operation.index)
        return
    earlier = queue.head if operation.in_order else None
    while earlier and earlier is not operation:
        if earlier.slot >= 0:
            _perform(machine, earlier)
        earlier = earlier.next
    _perform(machine, operation)
    while queue.head and queue.head.slot < 0:
        put(machine.free_operations, queue.head.index)
        queue.head = queue.head.next


def _perform(machine: Machine, operation: Operation) -> None:
    call(operation.perform, operation)
    last = take_last(machine.pending)
    machine.pending.items[operation.slot] = last
    machine.operations[last].slot = operation.slot
    operation.slot = -1
    if operation.staging:
        machine.busy_staging ^= 1 << (operation.staging - machine.staging) // STAGING_BYTES
    machine.epoch += 1
    release(machine, operation.thread.block.cluster)
