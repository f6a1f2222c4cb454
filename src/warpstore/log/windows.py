"""Replaying a journal in native code, a window of the file at a time. It needs no device.

A window has the frames that start in it, so its buffer reaches a frame's length further. Windows
are read and checked in any order, by any thread, and followed in order.
"""

import numpy as np

from warpstore.io import syscalls
from warpstore.io.statuses import READING
from warpstore.log import frames
from warpstore.log.format import BLOCK, MOST_PARTITIONS, PARTITION_BITS
from warpstore.log.frames import (
    BUFFER_BYTES,
    CUTS,
    ENTRY_BYTES,
    HEADER_BYTES,
    LONGEST_FRAME,
    PIECE_BYTES,
)
from warpstore.log.journal import apply, journal_at, size_of
from warpstore.native import intrinsics
from warpstore.native.decorators import jit
from warpstore.native.intrinsics import load64, store64, widen

SPAN = BUFFER_BYTES - LONGEST_FRAME
WINDOW = np.dtype(
    [
        ("buffer", "i8"),
        ("base", "i8"),
        ("synced", "i8"),  # the most that its frames say had been synced
        ("lengths", "i8", SPAN // BLOCK),  # of the intact frame that starts at each block
    ]
)
window_at = intrinsics.record_at(WINDOW)
INVALID = -1


@jit
def read(address: int, window_address: int, base: int, limit: int) -> int:
    """Read a window and find its intact frames. Return a status."""
    journal, window = journal_at(address), window_at(window_address)
    nbytes = min(limit - base, BUFFER_BYTES)
    status = syscalls.transfer_blocks(journal.file, READING, base, nbytes, window.buffer)
    if status:
        return status
    window.base, window.synced = base, 0
    for block in range(SPAN // BLOCK):
        place, length = block * BLOCK, 0
        if place < nbytes:
            frame = window.buffer + place
            length = frames.intact_length(frame, nbytes - place, journal.epoch, base + place)
            if length:
                window.synced = max(window.synced, frames.header_at(frame).synced)
        window.lengths[block] = length
    return 0


@jit
def follow(address: int, window_address: int, pieces: int) -> int:
    """Apply the frames from the journal's `end` on. Return a count of pieces, or INVALID."""
    journal, window, count = journal_at(address), window_at(window_address), 0
    while 0 <= journal.end - window.base < SPAN:
        start = journal.end - window.base
        header, length = frames.header_at(window.buffer + start), window.lengths[start // BLOCK]
        if not length:
            break
        data_bytes, entries = widen(header.data_bytes), widen(header.entries)
        if frames.used_bytes(data_bytes, entries) > length or data_bytes % 4:
            return INVALID
        place, table = start + HEADER_BYTES, start + HEADER_BYTES + data_bytes
        for index in range(entries):
            bits = frames.entry_at(window.buffer + table + index * ENTRY_BYTES).bits
            partition, amount = bits % MOST_PARTITIONS, (bits & ~CUTS) >> PARTITION_BITS
            kept = amount if bits & CUTS else size_of(address, partition)
            nbytes = 0 if bits & CUTS else amount
            if not apply(address, partition, kept, nbytes):
                return INVALID
            piece = frames.piece_at(pieces + count * PIECE_BYTES)
            piece.partition, piece.kept, piece.nbytes = partition, kept, nbytes
            piece.place = place
            place, count = place + frames.padded(nbytes), count + 1
        if place != table:
            return INVALID
        journal.end += length
        if header.ends_commit:
            journal.committed = journal.end
    return count


@jit
def trim(address: int, pieces: int, count: int) -> None:
    """Cut from each piece what a later one drops, so that they can be copied in any order."""
    sizes = journal_at(address).sizes
    # Going backwards, each size sinks to the least that later pieces keep.
    for index in range(count - 1, -1, -1):
        piece = frames.piece_at(pieces + index * PIECE_BYTES)
        limit = load64(sizes + 8 * piece.partition)
        store64(sizes + 8 * piece.partition, min(limit, piece.kept))
        piece.nbytes = max(min(widen(piece.nbytes), limit - piece.kept), 0)
    # What is left of a partition's pieces lies end to end, from there up to its size.
    for index in range(count):
        piece = frames.piece_at(pieces + index * PIECE_BYTES)
        store64(sizes + 8 * piece.partition, load64(sizes + 8 * piece.partition) + piece.nbytes)
