"""`wgmma`. Each warp computes its own 16 rows, as an asynchronous operation.

That reads shared memory and updates the lanes' accumulators, in their frames, when it completes.
A warp's products complete in order. An A in registers is read at once.

The four warps of a warpgroup issue their parts together, and a wait covers all four. CUTLASS relies
on that: after a wait, one thread of the 128 releases the operands' buffer.
"""

from __future__ import annotations

from warpstore.backends.cpu.runtime.addressing import describe, find, resolve_range
from warpstore.backends.cpu.runtime.async_queue import (
    PRODUCTS,
    commit_group,
    complete_groups,
    issue,
    new_operation,
    queue_of,
)
from warpstore.backends.cpu.runtime.bitfields import load_bits
from warpstore.backends.cpu.runtime.copies import CHUNK_BYTES
from warpstore.backends.cpu.runtime.fibers import suspend
from warpstore.backends.cpu.runtime.matrices import Fragment, frames_of, gather, scatter
from warpstore.backends.cpu.runtime.primitives import (
    LANE_BYTES,
    bits,
    copy,
    fill,
    outlined,
    store32,
)
from warpstore.backends.cpu.runtime.records import WORD, Array, Record
from warpstore.backends.cpu.runtime.run_queue import wake
from warpstore.backends.cpu.runtime.services import gather_warp, hold_warp
from warpstore.backends.cpu.runtime.state import ALL_LANES, WARP_SIZE, Operation, Space, Thread
from warpstore.backends.cpu.runtime.tensor_copies import swizzled
from warpstore.backends.cpu.runtime.tensor_core import A, B, C, Product, multiply

WARP_ROWS = 16
_GROUP_WARPS = 4
# A core matrix is eight lines of one chunk. Along K, every operand has two chunks.
_CORE_LINES = 8
_CHUNKS_ALONG_K = 2
_ADDRESS_MASK = (1 << 18) - 1


class Form(Record):
    product: Product
    bits: int  # of an element of A or B
    a: Fragment | None  # if A is in registers
    d: Fragment
    a_is_transposed: int
    b_is_transposed: int


class Operands(Record):
    """The start of an operation's payload. The frames follow it, and then an A from registers."""

    form: Form
    a: int
    b: int
    adds: int
    frames: Array[int]


_FRAMES = Operands.nbytes()
_SAVED_A = _FRAMES + WARP_SIZE * WORD


def multiply_async(
    thread: Thread, site: int, frame: int, form: Form, a: int, b: int, adds: int
) -> None:
    """Issue `wgmma.mma_async`, with the descriptors `a` and `b`."""
    if hold_warp(thread, site, frame, a * 3 + b * 2 + adds):
        operation = new_operation(thread)
        operation.perform = _multiply
        operation.in_order = True
        operands = Operands(operation.payload)
        operands.form = form
        operands.a = a
        operands.b = b
        operands.adds = adds
        operands.frames = frames_of(thread, operation.payload + _FRAMES)
        if form.a:
            gather(operation.payload + _SAVED_A, form.a, operands.frames)
        else:
            _check(thread, site, a, form.a_is_transposed, _first_row(thread), WARP_ROWS)
        _check(thread, site, b, form.b_is_transposed, 0, form.product.n)
        _issue_together(thread, operation)


def commit_products(thread: Thread, site: int) -> None:
    if gather_warp(thread, site, 0, 0):
        commit_group(thread, PRODUCTS)


def wait_for_products(thread: Thread, site: int, allowed: int) -> None:
    """Complete all but the newest `allowed` groups, in each warp of the warpgroup."""
    if gather_warp(thread, site, 0, 0):
        groups = queue_of(thread, PRODUCTS).committed_groups - allowed
        for rank in bits(_warpgroup(thread)):
            queue = queue_of(thread.block.warps[rank].threads[0], PRODUCTS)
            complete_groups(thread.machine, queue, groups)


def _issue_together(thread: Thread, operation: Operation) -> None:
    """Block until each warp of the warpgroup has its part. The last one issues them all."""
    warps = thread.block.warps
    thread.warp.product = operation
    for rank in bits(_warpgroup(thread)):
        if not warps[rank].product:
            suspend(thread)
            return
    for rank in bits(_warpgroup(thread)):
        warp = warps[rank]
        part = warp.product
        warp.product = None
        if part:
            issue(part, queue_of(part.thread, PRODUCTS))
        wake(thread.machine, warp, ALL_LANES ^ (warp is thread.warp) << thread.lane)


def _warpgroup(thread: Thread) -> int:
    """Return the set of the block's warps that are in the thread's warpgroup."""
    first = thread.warp.rank // _GROUP_WARPS * _GROUP_WARPS
    return ((1 << _GROUP_WARPS) - 1 << first) & (1 << thread.machine.block_warps) - 1


def _first_row(thread: Thread) -> int:
    return thread.warp.rank % _GROUP_WARPS * WARP_ROWS


def _position(chunk: int, is_transposed: int) -> int:
    """Return where along M or N a chunk starts, if the chunks of a tile are numbered in order."""
    return chunk // WARP_ROWS * _CORE_LINES if is_transposed else chunk // _CHUNKS_ALONG_K


def _offset(descriptor: int, is_transposed: int, first: int, chunk: int) -> int:
    """Return the offset in shared memory of a chunk of the rows or columns from `first` on."""
    leading = (descriptor >> 16 & 0x3FFF) * CHUNK_BYTES
    stride = (descriptor >> 32 & 0x3FFF) * CHUNK_BYTES
    mode = -(descriptor >> 62) & 3
    width = CHUNK_BYTES << mode
    position = first + _position(chunk, is_transposed)
    if is_transposed:
        line = chunk % WARP_ROWS
        across = position * 2 // width * (leading if mode else stride) + position * 2 % width
        along = line // _CORE_LINES * (stride if mode else leading)
    else:
        line = position
        across = position // _CORE_LINES * stride
        along = chunk % _CHUNKS_ALONG_K * (CHUNK_BYTES if mode else leading)
    offset = (descriptor & 0x3FFF) * CHUNK_BYTES + line % _CORE_LINES * width + across + along
    return swizzled(offset & _ADDRESS_MASK, mode, descriptor >> 49)


@outlined
def _check(
    thread: Thread, site: int, descriptor: int, is_transposed: int, first: int, count: int
) -> None:
    start = end = 0
    for chunk in range(count * _CHUNKS_ALONG_K):
        offset = _offset(descriptor, is_transposed, first, chunk)
        if offset < start or offset + CHUNK_BYTES > end:
            resolve_range(thread, site, offset, describe(Space.SHARED, 1, 0), CHUNK_BYTES)
            found = find(thread.machine.shared_ranges, offset)
            if found:
                start = found.start
                end = found.end


def _multiply(operation: Operation) -> None:
    thread = operation.thread
    scratch = thread.machine.scratch
    operands = Operands(operation.payload)
    form = operands.form
    product = form.product
    if form.a:
        copy(scratch + A, operation.payload + _SAVED_A, WARP_ROWS * product.k * LANE_BYTES)
    else:
        _read(thread, form, operands.a, True)
    _read(thread, form, operands.b, False)
    if operands.adds:
        gather(scratch + C, form.d, operands.frames)
    else:
        fill(scratch + C, 0, WARP_ROWS * product.n * LANE_BYTES)
    multiply(scratch, product)
    scatter(scratch + C, form.d, operands.frames)


@outlined
def _read(thread: Thread, form: Form, descriptor: int, is_a: bool) -> None:
    """Copy the warp's rows of A, or all of B, from shared to scratch memory."""
    # With a constant width, the usual case compiles to a tight loop.
    if form.bits == 16:
        _read_elements(thread, form, descriptor, is_a, 16)
    else:
        _read_elements(thread, form, descriptor, is_a, form.bits)


def _read_elements(thread: Thread, form: Form, descriptor: int, is_a: bool, width: int) -> None:
    product = form.product
    is_transposed = form.a_is_transposed if is_a else form.b_is_transposed
    matrix = thread.machine.scratch + (A if is_a else B)
    first = _first_row(thread) if is_a else 0
    # The distances in the matrix between neighbours along M or N, along K, and within a chunk.
    across = LANE_BYTES * (product.k if is_a else 1)
    along = LANE_BYTES * (1 if is_a else product.n)
    step = across if is_transposed else along
    count = 8 * CHUNK_BYTES // width
    for chunk in range((WARP_ROWS if is_a else product.n) * _CHUNKS_ALONG_K):
        source = thread.block.shared + _offset(descriptor, is_transposed, first, chunk)
        k = chunk % WARP_ROWS if is_transposed else chunk % _CHUNKS_ALONG_K * count
        target = matrix + _position(chunk, is_transposed) * across + k * along
        for index in range(count):
            store32(target + index * step, load_bits(source, index * width, width))
