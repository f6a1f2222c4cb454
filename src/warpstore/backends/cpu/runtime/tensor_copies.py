"""Tensor copies, between a box of a tensor in global memory and a tile in shared memory.

A copy decodes its tensor map into a `Box` when it is issued. Tiled and im2col boxes are both rows
of consecutive bytes, which an odometer over the outer dimensions visits in order. In an interleaved
tensor, a row is the 16 or 32 bytes of one pixel.
"""

from __future__ import annotations

from warpstore.backends.cpu.runtime.addressing import WRITES, describe, find, resolve_range
from warpstore.backends.cpu.runtime.async_queue import BULK_COPIES, issue, new_operation, queue_of
from warpstore.backends.cpu.runtime.bitfields import load_bits, sign_extend, store_bits
from warpstore.backends.cpu.runtime.copies import CHUNK_BYTES, in_block, resolve_barrier, write
from warpstore.backends.cpu.runtime.mbarriers import update_mbarrier
from warpstore.backends.cpu.runtime.primitives import bits, copy, load32, outlined, store, store32
from warpstore.backends.cpu.runtime.records import WORD, Array, Record
from warpstore.backends.cpu.runtime.run_queue import stop
from warpstore.backends.cpu.runtime.state import (
    SHARED_OFFSET_MASK,
    Misuse,
    Operation,
    Reduction,
    Space,
    Status,
    Thread,
)
from warpstore.backends.cpu.tensor_map import TYPE_BYTES, Bit
from warpstore.backends.tensor_map import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES

# A swizzle permutes the chunks within each line of shared memory.
LINE_BYTES = 128
_NAN_FILL = 0x7FF77FF77FF77FF7
_TF32_NAN = 0x7FFFE000
_UNBOUNDED = 1 << 62
# Four bits for each element type.
_TYPE_BYTES = sum(size << 4 * number for number, size in enumerate(TYPE_BYTES))


class Request(Record):
    """The operands of a tensor copy. `tile` is a shared address."""

    tensor_map: int
    tile: int
    rank: int
    is_im2col: int
    coordinates: Array[int]
    offsets: Array[int]


class Axis(Record):
    size: int
    stride: int
    # `position` goes from `start` by `step`, and past `last` back to `restart`.
    position: int
    start: int
    step: int
    last: int
    restart: int
    offset: int


class Box(Record):
    origin: int  # the address of the first row's start, with every outer coordinate zero
    axes: Array[Axis]
    axis_count: int
    rows: int
    # A row has `row_bytes`, and those from `first` to `end` are inside the tensor.
    row_bytes: int
    first: int
    end: int
    # The tile: its offset in shared memory, the distance between its rows, and its swizzle.
    offset: int
    pitch: int
    swizzle: int
    fill: int
    rounds_to_tf32: int


_BOX_BYTES = Box.nbytes()


def swizzled(offset: int, mode: int, phase: int) -> int:
    """Return where a swizzle of `16 << mode` bytes puts an offset in shared memory."""
    return offset ^ (offset // LINE_BYTES - phase & (1 << mode) - 1) * CHUNK_BYTES


def load_tensor(thread: Thread, site: int, request: Request, barrier: int, blocks: int) -> None:
    """Issue a copy to the shared memory of each block in the mask `blocks`."""
    for rank in bits(blocks):
        operation = new_operation(thread)
        operation.perform = _load
        _prepare(operation, site, request, 0)
        access = describe(Space.CLUSTER, LINE_BYTES, WRITES)
        tile = in_block(request.tile, rank)
        operation.target = resolve_range(thread, site, tile, access, _tile_bytes(_box(operation)))
        operation.barrier = resolve_barrier(thread, site, barrier, request.tile, rank)
        issue(operation, None)


def store_tensor(
    thread: Thread, site: int, request: Request, reductions: Array[Reduction] | None
) -> None:
    """Issue a copy from shared memory. A reduction comes with its function for each type."""
    operation = new_operation(thread)
    operation.perform = _store
    for index in range(request.rank):
        if request.coordinates[index] < 0:
            stop(thread, site, Status.MISUSE, Misuse.NEGATIVE_COORDINATE)
    element_type = _prepare(operation, site, request, WRITES)
    if reductions:
        operation.reduction = reductions[element_type]
        if not reductions[element_type].function:
            stop(thread, site, Status.MISUSE, Misuse.REDUCTION_TYPE)
    operation.source_bytes = _tile_bytes(_box(operation))
    access = describe(Space.SHARED, LINE_BYTES, 0)
    operation.source = resolve_range(thread, site, request.tile, access, operation.source_bytes)
    issue(operation, queue_of(thread, BULK_COPIES))


def replace_field(thread: Thread, tensor_map: int, position: int, width: int, value: int) -> None:
    store_bits(tensor_map, position, width, value)
    thread.progressed = 1


def _box(operation: Operation) -> Box:
    return Box(operation.payload)


@outlined
def _prepare(operation: Operation, site: int, request: Request, writes: int) -> int:
    """Decode the box, check its global memory, and return the type of its elements."""
    thread = operation.thread
    access = describe(Space.GENERIC, TENSOR_MAP_ALIGNMENT, 0)
    tensor_map = resolve_range(thread, site, request.tensor_map, access, TENSOR_MAP_BYTES)
    element_type = load_bits(tensor_map, Bit.TYPE, 4)
    element_bytes = _TYPE_BYTES >> 4 * element_type & 15
    kind = load_bits(tensor_map, Bit.RANK, 3) + 1 | load_bits(tensor_map, Bit.IS_IM2COL, 1) << 4
    if kind != request.rank | request.is_im2col << 4 or not element_bytes:
        stop(thread, site, Status.MISUSE, Misuse.MAP_KIND)
    box = _box(operation)
    box.axes = Array(operation.payload + _BOX_BYTES, Axis)
    _decode_rows(box, tensor_map, request, element_bytes)
    if box.origin % CHUNK_BYTES or box.row_bytes % CHUNK_BYTES:
        stop(thread, site, Status.MISUSE, Misuse.MAP_COORDINATE)
    _decode_axes(box, tensor_map, request)
    # Before the rows are walked, since a map of garbage can have billions.
    if box.rows * box.pitch > SHARED_OFFSET_MASK:
        stop(thread, site, Status.MISUSE, Misuse.MAP_KIND)
    for index in range(box.axis_count):
        axis = box.axes[index]
        if axis.start < axis.restart or axis.start > axis.last:
            stop(thread, site, Status.MISUSE, Misuse.OUTSIDE_BOUNDING_BOX)
        is_spatial = request.is_im2col and index < request.rank - 2
        if writes and is_spatial and (axis.restart < 0 or axis.last >= axis.size):
            stop(thread, site, Status.MISUSE, Misuse.PADDED_STORE)
    _rewind(box)
    access = describe(Space.GLOBAL, 1, writes)
    for _ in range(box.rows):
        row = _next_row(box)
        if row:
            resolve_range(thread, site, row + box.first, access, box.end - box.first)
    return element_type


def _decode_rows(box: Box, tensor_map: int, request: Request, element_bytes: int) -> None:
    box.origin = load_bits(tensor_map, Bit.ADDRESS, 64)
    box.offset = request.tile & SHARED_OFFSET_MASK
    box.swizzle = load_bits(tensor_map, Bit.SWIZZLE, 2)
    box.fill = _NAN_FILL * load_bits(tensor_map, Bit.FILLS_NAN, 1)
    box.rounds_to_tf32 = load_bits(tensor_map, Bit.ROUNDS_TO_TF32, 1)
    interleave = load_bits(tensor_map, Bit.INTERLEAVE, 2)
    if interleave:
        box.first = 0
        box.end = box.pitch = box.row_bytes = 8 << interleave
        return
    start = request.coordinates[0] * element_bytes
    box.origin += start
    box.row_bytes = (load_bits(tensor_map, Bit.BOX, 8) + 1) * element_bytes
    box.pitch = max(box.row_bytes, CHUNK_BYTES << box.swizzle)
    box.first = max(-start, 0)
    box.end = min((load_bits(tensor_map, Bit.SIZES, 32) + 1) * element_bytes - start, box.row_bytes)


def _decode_axes(box: Box, tensor_map: int, request: Request) -> None:
    is_interleaved = load_bits(tensor_map, Bit.INTERLEAVE, 2) != 0
    box.axis_count = request.rank - 1 + is_interleaved
    box.rows = load_bits(tensor_map, Bit.PIXELS, 10) + 1 if request.is_im2col else 1
    for index in range(box.axis_count):
        dimension = index + 1 - is_interleaved
        axis = box.axes[index]
        axis.size = load_bits(tensor_map, Bit.SIZES + 32 * dimension, 32) + 1
        axis.stride = _stride(tensor_map, dimension) if dimension else box.row_bytes
        axis.step = load_bits(tensor_map, Bit.STEPS + 3 * dimension, 3) + 1
        axis.start = axis.restart = axis.last = request.coordinates[dimension]
        axis.offset = 0
        # A copy takes one slice of an interleaved tensor's channels.
        is_slice = is_interleaved and dimension == request.rank - 2
        if not request.is_im2col and not is_slice:
            axis.last += load_bits(tensor_map, Bit.BOX + 8 * dimension, 8)
            box.rows *= (axis.last - axis.start) // axis.step + 1
        elif index < request.rank - 2:
            width = 16 // (request.rank - 2)
            lower = load_bits(tensor_map, Bit.LOWER_CORNER + index * width, width)
            upper = load_bits(tensor_map, Bit.UPPER_CORNER + index * width, width)
            axis.restart = sign_extend(lower, width)
            axis.last = axis.size - 1 + sign_extend(upper, width)
            axis.offset = request.offsets[index]
        elif not is_slice:
            axis.last = _UNBOUNDED


def _stride(tensor_map: int, dimension: int) -> int:
    high = load_bits(tensor_map, Bit.HIGH_STRIDES + 4 * (dimension - 1), 4)
    return (high << 32 | load_bits(tensor_map, Bit.STRIDES + 32 * (dimension - 1), 32)) << 4


@outlined
def _tile_bytes(box: Box) -> int:
    """Return how far the tile reaches. A swizzle moves its chunks within their lines."""
    end = 0
    for row in range(min(box.rows, LINE_BYTES // CHUNK_BYTES)):
        for chunk in range(box.row_bytes // CHUNK_BYTES):
            end = max(end, _place(box, box.rows - 1 - row, chunk * CHUNK_BYTES) + CHUNK_BYTES)
    return end


def _place(box: Box, row: int, at: int) -> int:
    """Return the offset in the tile of the chunk that starts `at` bytes into a row."""
    return swizzled(box.offset + row * box.pitch + at, box.swizzle, 0) - box.offset


def _rewind(box: Box) -> None:
    for index in range(box.axis_count):
        box.axes[index].position = box.axes[index].start


@outlined
def _next_row(box: Box) -> int:
    """Advance by a row. Return its address, or zero if all of it is outside the tensor."""
    address = box.origin
    inside = box.first < box.end
    carries = True
    for index in range(box.axis_count):
        axis = box.axes[index]
        coordinate = axis.position + axis.offset
        inside = inside and coordinate >= 0 and coordinate < axis.size
        address += coordinate * axis.stride
        if carries:
            axis.position += axis.step
            carries = axis.position > axis.last
            if carries:
                axis.position = axis.restart
    # The lowest bit keeps a null address from being taken for a row that is outside.
    return (address if address else 1) if inside else 0


def _load(operation: Operation) -> None:
    box = _box(operation)
    _rewind(box)
    for row in range(box.rows):
        address = _next_row(box)
        for chunk in range(box.row_bytes // CHUNK_BYTES):
            at = chunk * CHUNK_BYTES
            place = operation.target + _place(box, row, at)
            count = min(box.end - at, CHUNK_BYTES) if address and at >= box.first else 0
            if count == CHUNK_BYTES:
                copy(place, address + at, CHUNK_BYTES)
            else:
                store(place, box.fill)
                store(place + WORD, box.fill)
                copy(place, address + at, max(count, 0))
            if box.rounds_to_tf32:
                for index in range(max(count, 0) // 4):
                    store32(place + 4 * index, _round_to_tf32(load32(place + 4 * index)))
    update_mbarrier(operation.thread, operation.barrier, 0, -box.rows * box.row_bytes, 0)


def _round_to_tf32(word: int) -> int:
    if word & 0x7FFFFFFF > 0x7F800000:
        return _TF32_NAN
    return word + 0xFFF + (word >> 13 & 1) & -0x2000


def _store(operation: Operation) -> None:
    box = _box(operation)
    _rewind(box)
    for row in range(box.rows):
        address = _next_row(box)
        # An H100 writes a row's last chunk whole, even where the tensor ends within it.
        memory = find(operation.thread.machine.writable, address) if address else None
        if memory:
            for chunk in range((box.end + CHUNK_BYTES - 1) // CHUNK_BYTES):
                at = chunk * CHUNK_BYTES
                count = min(memory.end - address - at, CHUNK_BYTES)
                source = operation.source + _place(box, row, at)
                write(address + at, source, count, operation.reduction)
