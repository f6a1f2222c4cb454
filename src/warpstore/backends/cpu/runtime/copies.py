"""Asynchronous copies of consecutive bytes: `cp.async`, bulk copies, `st.async` and `red.async`."""

from warpstore.backends.cpu.runtime.addressing import ATOMIC, WRITES, describe, resolve_range
from warpstore.backends.cpu.runtime.async_queue import (
    BULK_COPIES,
    COPIES,
    issue,
    new_operation,
    queue_of,
)
from warpstore.backends.cpu.runtime.bitfields import load_bits, store_bits
from warpstore.backends.cpu.runtime.mbarriers import update_mbarrier
from warpstore.backends.cpu.runtime.primitives import bits, call3, copy, fill, outlined
from warpstore.backends.cpu.runtime.records import WORD
from warpstore.backends.cpu.runtime.run_queue import stop
from warpstore.backends.cpu.runtime.state import (
    RANK_SHIFT,
    SHARED_OFFSET_MASK,
    Misuse,
    Operation,
    Reduction,
    Space,
    Status,
    Thread,
)

CHUNK_BYTES = 16


def copy_async(thread: Thread, target: int, source: int, nbytes: int, source_bytes: int) -> None:
    """Issue `cp.async` between host addresses. Past `source_bytes`, it writes zeros."""
    operation = _new_copy(thread, target, source, nbytes, None)
    operation.source_bytes = source_bytes
    issue(operation, queue_of(thread, COPIES))


def arrive_after_copies(thread: Thread, barrier: int) -> None:
    operation = new_operation(thread)
    operation.perform = _arrive
    operation.barrier = barrier
    operation.in_order = True
    issue(operation, queue_of(thread, COPIES))


def store_bulk(
    thread: Thread, site: int, target: int, source: int, nbytes: int, reduction: Reduction | None
) -> None:
    """Issue a bulk copy from shared to global memory."""
    origin = _resolve_bulk(thread, site, source, describe(Space.SHARED, CHUNK_BYTES, 0), nbytes)
    place = _resolve_bulk(thread, site, target, describe(Space.GLOBAL, CHUNK_BYTES, WRITES), nbytes)
    issue(_new_copy(thread, place, origin, nbytes, reduction), queue_of(thread, BULK_COPIES))


def load_bulk(
    thread: Thread,
    site: int,
    target: int,
    source: int,
    source_space: int,
    nbytes: int,
    barrier: int,
    blocks: int,
    reduction: Reduction | None,
) -> None:
    """Issue a bulk copy to the shared memory of each block in the mask `blocks`."""
    origin = _resolve_bulk(thread, site, source, describe(source_space, CHUNK_BYTES, 0), nbytes)
    access = describe(Space.CLUSTER, CHUNK_BYTES, WRITES)
    for rank in bits(blocks):
        place = _resolve_bulk(thread, site, in_block(target, rank), access, nbytes)
        operation = _new_copy(thread, place, origin, nbytes, reduction)
        operation.barrier = resolve_barrier(thread, site, barrier, target, rank)
        issue(operation, None)


def store_async(
    thread: Thread,
    site: int,
    target: int,
    values: int,
    nbytes: int,
    barrier: int,
    reduction: Reduction | None,
) -> None:
    """Issue `st.async` or `red.async` of the bytes that are at the host address `values` now."""
    place = resolve_range(thread, site, target, describe(Space.CLUSTER, nbytes, WRITES), nbytes)
    operation = _new_copy(thread, place, 0, nbytes, reduction)
    operation.source = operation.payload
    copy(operation.payload, values, nbytes)
    operation.barrier = resolve_barrier(thread, site, barrier, target, target >> RANK_SHIFT)
    issue(operation, None)


def in_block(address: int, rank: int) -> int:
    return address & SHARED_OFFSET_MASK | rank << RANK_SHIFT


def resolve_barrier(thread: Thread, site: int, barrier: int, target: int, rank: int) -> int:
    """Return the host address of the mbarrier that a copy to `target` signals in a block."""
    if (barrier ^ target) >> RANK_SHIFT:
        stop(thread, site, Status.MISUSE, Misuse.BARRIER_ELSEWHERE)
    access = describe(Space.CLUSTER, WORD, WRITES | ATOMIC)
    return resolve_range(thread, site, in_block(barrier, rank), access, WORD)


@outlined
def write(target: int, source: int, nbytes: int, reduction: Reduction | None) -> None:
    """Copy bytes, or combine them with those at the target."""
    if not reduction:
        copy(target, source, nbytes)
        return
    width = 8 * reduction.element_bytes
    for index in range(nbytes // reduction.element_bytes):
        old = load_bits(target, index * width, width)
        new = call3(reduction.function, old, load_bits(source, index * width, width), 0)
        store_bits(target, index * width, width, new)


def _resolve_bulk(thread: Thread, site: int, address: int, access: int, nbytes: int) -> int:
    if nbytes % CHUNK_BYTES:
        stop(thread, site, Status.MISUSE, Misuse.COPY_SIZE)
    return resolve_range(thread, site, address, access, nbytes) if nbytes else 0


def _new_copy(
    thread: Thread, target: int, source: int, nbytes: int, reduction: Reduction | None
) -> Operation:
    operation = new_operation(thread)
    operation.perform = _copy
    operation.target = target
    operation.source = source
    operation.target_bytes = operation.source_bytes = nbytes
    operation.reduction = reduction
    return operation


def _copy(operation: Operation) -> None:
    count = operation.source_bytes
    write(operation.target, operation.source, count, operation.reduction)
    fill(operation.target + count, 0, operation.target_bytes - count)
    if operation.barrier and count:
        update_mbarrier(operation.thread, operation.barrier, 0, -count, 0)


def _arrive(operation: Operation) -> None:
    update_mbarrier(operation.thread, operation.barrier, 1, 0, 0)
