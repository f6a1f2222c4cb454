"""Building and checking the journal's frames in native code. See docs/reference/log-format.md."""

import numpy as np

from warpstore.io import checksum
from warpstore.io.checksum import SEAL_BYTES
from warpstore.log.format import BLOCK, PARTITION_BITS
from warpstore.native import intrinsics
from warpstore.native.decorators import inlined, jit
from warpstore.native.intrinsics import widen

LONGEST_FRAME = 256 << 10
LONGEST_ENTRY = 4096
BUFFER_BYTES = 4 << 20  # of frames that are read or written together

HEADER = np.dtype(
    [
        ("epoch", "<i8"),
        ("position", "<i8"),
        ("synced", "<i8"),
        ("length", "<u4"),
        ("entries", "<u4"),
        ("data_bytes", "<u4"),
        ("ends_commit", "<u4"),
    ]
)
# An entry packs a partition and an amount: the bytes to append, or with CUTS, the bytes to keep.
ENTRY_BYTES = 8
CUTS = -(1 << 63)
# Bytes to put after the first `kept` of a partition, and their place in a buffer.
PIECE = np.dtype([("partition", "u4"), ("nbytes", "u4"), ("kept", "i8"), ("place", "i8")])
# Frames being built. The table has the open frame's entries, which go after its data.
BATCH = np.dtype(
    [
        ("buffer", "i8"),
        ("closed_bytes", "i8"),
        ("data_bytes", "i8"),
        ("entries", "i8"),
        ("table", "u1", LONGEST_FRAME),
    ]
)

HEADER_BYTES, PIECE_BYTES = HEADER.itemsize, PIECE.itemsize
MOST_PIECES = BUFFER_BYTES // ENTRY_BYTES

header_at = intrinsics.record_at(HEADER)
entry_at = intrinsics.record_at(np.dtype([("bits", "<i8")]))
piece_at, batch_at = intrinsics.record_at(PIECE), intrinsics.record_at(BATCH)

_TABLE = BATCH.itemsize - LONGEST_FRAME
_memset = intrinsics.libc("memset")


@inlined
def padded(nbytes: int) -> int:
    return (nbytes + 3) & -4


@inlined
def used_bytes(data_bytes: int, entries: int) -> int:
    return HEADER_BYTES + data_bytes + entries * ENTRY_BYTES + SEAL_BYTES


@inlined
def _limit(address: int, position: int) -> int:
    """Return the open frame's greatest length, in a batch that will be written at `position`.

    No frame crosses a multiple of LONGEST_FRAME, since a disk takes aligned writes faster.
    """
    closed_bytes: int = batch_at(address).closed_bytes
    return LONGEST_FRAME - (position + closed_bytes) % LONGEST_FRAME


@inlined
def _fits(address: int, position: int, nbytes: int) -> bool:
    batch = batch_at(address)
    needed = used_bytes(batch.data_bytes + padded(nbytes), batch.entries + 2)
    return needed <= _limit(address, position)


@inlined
def has_room(address: int, position: int, nbytes: int) -> bool:
    closed_bytes: int = batch_at(address).closed_bytes
    return _fits(address, position, nbytes) or closed_bytes + 2 * LONGEST_FRAME <= BUFFER_BYTES


@inlined
def _add_entry(address: int, bits: int) -> None:
    batch = batch_at(address)
    entry_at(address + _TABLE + batch.entries * ENTRY_BYTES).bits = bits
    batch.entries += 1


@inlined
def add(address: int, position: int, partition: int, cut_to: int, nbytes: int) -> int:
    """Add a cut, unless `cut_to` is negative, and an append. The batch must have room.

    Return the place in the buffer for the new bytes.
    """
    batch = batch_at(address)
    if not _fits(address, position, nbytes):
        _close_frame(address, _limit(address, position))
    if cut_to >= 0:
        _add_entry(address, CUTS | cut_to << PARTITION_BITS | partition)
    if nbytes:
        _add_entry(address, nbytes << PARTITION_BITS | partition)
    place: int = batch.closed_bytes + HEADER_BYTES + batch.data_bytes
    batch.data_bytes += padded(nbytes)
    if nbytes % 4:
        intrinsics.store32(batch.buffer + place + padded(nbytes) - 4, 0)
    return place


@jit
def _close_frame(address: int, length: int) -> None:
    batch = batch_at(address)
    frame, used = batch.buffer + batch.closed_bytes, used_bytes(batch.data_bytes, batch.entries)
    header = header_at(frame)
    header.length, header.entries, header.data_bytes = length, batch.entries, batch.data_bytes
    table = frame + HEADER_BYTES + batch.data_bytes
    intrinsics.copy(table, address + _TABLE, batch.entries * ENTRY_BYTES)
    _memset(frame + used - SEAL_BYTES, 0, length - used)
    batch.closed_bytes += length
    batch.entries = batch.data_bytes = 0


@jit
def close_batch(address: int) -> int:
    """Close the open frame, return the length of all the batch's frames, and empty the batch."""
    batch = batch_at(address)
    _close_frame(address, (used_bytes(batch.data_bytes, batch.entries) + BLOCK - 1) & -BLOCK)
    nbytes: int = batch.closed_bytes
    batch.closed_bytes = 0
    return nbytes


@jit
def seal(buffer: int, nbytes: int, epoch: int, position: int, synced: int, commits: bool) -> None:
    """Fill in a closed batch's headers and checksums, once its entries' bytes are in place."""
    place = 0
    while place < nbytes:
        header = header_at(buffer + place)
        header.epoch, header.position, header.synced = epoch, position + place, synced
        header.ends_commit = commits and place + header.length == nbytes
        checksum.seal(buffer + place, widen(header.length))
        place += header.length


@jit
def intact_length(frame: int, room: int, epoch: int, position: int) -> int:
    """Return the length of a whole frame of this epoch and position, and otherwise zero."""
    header = header_at(frame)
    length = widen(header.length)
    if header.epoch != epoch or header.position != position:
        return 0
    if not 0 < length <= min(room, LONGEST_FRAME) or length % BLOCK:
        return 0
    return length if checksum.is_sealed(frame, length) else 0
