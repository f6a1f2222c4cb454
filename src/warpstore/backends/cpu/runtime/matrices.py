"""The matrix instructions of a warp: `mma`, `wmma`, `ldmatrix`, `stmatrix` and `movmatrix`.

Each lane puts its registers in a frame. The last lane to arrive gathers whole matrices from the
frames into scratch memory, works on them, and scatters the result back.
"""

from __future__ import annotations

from warpstore.backends.cpu.runtime.addressing import WRITES, resolve_range
from warpstore.backends.cpu.runtime.bitfields import load_bits, store_bits
from warpstore.backends.cpu.runtime.primitives import call3, copy, load, outlined
from warpstore.backends.cpu.runtime.records import WORD, Array, Record
from warpstore.backends.cpu.runtime.services import gather_warp
from warpstore.backends.cpu.runtime.state import WARP_SIZE, Thread
from warpstore.backends.cpu.runtime.tensor_core import SCRATCH_BYTES, A, B, C, Product, multiply

# The scratch memory ends with the addresses of the lanes' frames.
ALL_SCRATCH_BYTES = SCRATCH_BYTES + WARP_SIZE * WORD
ROW_BYTES = 16


class Fragment(Record):
    """How a matrix is spread over a warp.

    A lane's element `e` has `bits` bits, at bit `positions[e]` of its frame. In the matrix, it is
    at index `lanes[lane] + elements[e]`, and takes `cell_bits`.
    """

    bits: int
    cell_bits: int
    count: int
    positions: Array[int]
    elements: Array[int]
    lanes: Array[int]


class Fragments(Record):
    a: Fragment
    b: Fragment
    c: Fragment
    d: Fragment


def frames_of(thread: Thread, address: int) -> Array[int]:
    """Copy the `value` of each lane, which is its frame, to an array at `address`."""
    frames = Array(address, int)
    for lane in range(WARP_SIZE):
        frames[lane] = thread.warp.threads[lane].value
    return frames


@outlined
def gather(matrix: int, fragment: Fragment, frames: Array[int]) -> None:
    # With constant widths, the usual case compiles to a tight loop.
    if fragment.bits == 32 and fragment.cell_bits == 32:
        _move(matrix, fragment, frames, 32, 32, False)
    else:
        _move(matrix, fragment, frames, fragment.bits, fragment.cell_bits, False)


@outlined
def scatter(matrix: int, fragment: Fragment, frames: Array[int]) -> None:
    if fragment.bits == 32 and fragment.cell_bits == 32:
        _move(matrix, fragment, frames, 32, 32, True)
    else:
        _move(matrix, fragment, frames, fragment.bits, fragment.cell_bits, True)


def _move(
    matrix: int, fragment: Fragment, frames: Array[int], bits: int, cell_bits: int, scatters: bool
) -> None:
    positions = fragment.positions
    elements = fragment.elements
    for lane in range(WARP_SIZE):
        frame = frames[lane]
        first = fragment.lanes[lane]
        for element in range(fragment.count):
            cell = (first + elements[element]) * cell_bits
            if scatters:
                store_bits(frame, positions[element], bits, load_bits(matrix, cell, cell_bits))
            else:
                store_bits(matrix, cell, cell_bits, load_bits(frame, positions[element], bits))


def _gather_operands(thread: Thread, fragments: Fragments) -> Array[int]:
    scratch = thread.machine.scratch
    frames = frames_of(thread, scratch + SCRATCH_BYTES)
    gather(scratch + A, fragments.a, frames)
    gather(scratch + B, fragments.b, frames)
    gather(scratch + C, fragments.c, frames)
    return frames


def multiply_fragments(
    thread: Thread, site: int, frame: int, fragments: Fragments, product: Product
) -> None:
    if gather_warp(thread, site, frame, 0):
        frames = _gather_operands(thread, fragments)
        multiply(thread.machine.scratch, product)
        scatter(thread.machine.scratch + C, fragments.d, frames)


def multiply_by_element(
    thread: Thread, site: int, frame: int, fragments: Fragments, n: int, k: int, function: int
) -> None:
    """Compute each element of D as `function(row of A, column of B, element of C)`.

    It is for the products that are chains of fused multiply-adds. Every cell has 64 bits.
    """
    if gather_warp(thread, site, frame, 0):
        frames = _gather_operands(thread, fragments)
        scratch = thread.machine.scratch
        d = fragments.d
        for lane in range(WARP_SIZE):
            for element in range(d.count):
                index = d.lanes[lane] + d.elements[element]
                row = scratch + A + index // n * k * WORD
                column = scratch + B + index % n * WORD
                result = call3(function, row, column, load(scratch + C + index * WORD))
                store_bits(frames[lane], d.positions[element], d.bits, result)


def transfer_fragment(
    thread: Thread,
    site: int,
    frame: int,
    fragment: Fragment,
    address: int,
    access: int,
    stride: int,
    lines: int,
    line_bytes: int,
) -> None:
    """Do `wmma.load` or `wmma.store`, of rows or columns that are `stride` bytes apart."""
    if gather_warp(thread, site, frame, address ^ stride << 32):
        scratch = thread.machine.scratch
        frames = frames_of(thread, scratch + SCRATCH_BYTES)
        if access & WRITES:
            gather(scratch, fragment, frames)
            thread.progressed = 1
        for line in range(lines):
            host = resolve_range(thread, site, address + line * stride, access, line_bytes)
            if access & WRITES:
                copy(host, scratch + line * line_bytes, line_bytes)
            else:
                copy(scratch + line * line_bytes, host, line_bytes)
        if not access & WRITES:
            scatter(scratch, fragment, frames)


def transfer_rows(
    thread: Thread, site: int, frame: int, fragment: Fragment, rows: int, stores: bool
) -> None:
    """Do `ldmatrix` or `stmatrix`. A frame starts with the host address of its lane's row."""
    if gather_warp(thread, site, frame, 0):
        scratch = thread.machine.scratch
        frames = frames_of(thread, scratch + SCRATCH_BYTES)
        if stores:
            gather(scratch, fragment, frames)
            thread.progressed = 1
        for row in range(rows):
            if stores:
                copy(load(frames[row]), scratch + row * ROW_BYTES, ROW_BYTES)
            else:
                copy(scratch + row * ROW_BYTES, load(frames[row]), ROW_BYTES)
        if not stores:
            scatter(scratch, fragment, frames)


def rearrange(thread: Thread, site: int, frame: int, old: Fragment, new: Fragment) -> None:
    if gather_warp(thread, site, frame, 0):
        frames = frames_of(thread, thread.machine.scratch + SCRATCH_BYTES)
        gather(thread.machine.scratch, old, frames)
        scatter(thread.machine.scratch, new, frames)
